"""Finds a model's names for recorded tensors.

Names may differ by wrappers: torch.compile, DataParallel, Opacus and peft. A list has no names, and
may hold only the part of a model that is federated.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import groupby, product

from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.core.weights import Weights

UNUSED = ".original_module."
"""peft keeps the head from before training beside the one that it trains."""
_WRAPPER = re.compile(
    r"(?<![^.])(module|_module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_PEFT = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|modules_to_save\.[^.]+)\."
    r"|(?<=\.lora_magnitude_vector)\..*"
)
# The adapter's name, which peft leaves out of what it saves.
_ADAPTER = re.compile(r"(\.lora_\w+)\.(?!weight$|bias$)[^.]+|\.default(?![^.])")


def matched(given: Iterable[str], wanted: Collection[str]) -> dict[str, str]:
    """For each `given` name, the `wanted` one that means the same tensor, or else itself.

    A layer may itself be called `module`, so a looser form counts only where it leaves no doubt.
    """
    given, found = list(given), dict[str, str]()
    for inner, own in product(_peeled(given), _peeled(wanted)):
        if inner.keys() <= own.keys():
            return {name: own[key] for key, name in inner.items()}
    for form in (str, _unwrapped, _plain):
        taken = set(found.values())
        free = _by_form((name for name in wanted if name not in taken), form)
        left = _by_form((name for name in given if name not in found), form)
        found |= {name: free[key] for key, name in left.items() if key in free}
    return {name: found.get(name, name) for name in given}


def is_list(names: Collection[str]) -> bool:
    """Whether the tensors came without names, and are known by their places."""
    return bool(names) and all(name.partition(" of ")[0].isdecimal() for name in names)


def _peeled(names: Iterable[str]) -> Iterator[dict[str, str]]:
    """The names by what is left of them, as one wrapper after another comes off them all."""
    inner = {name: name for name in names}
    yield inner
    while inner and (outer := _WRAPPER.match(min(inner))):
        if not all(key.startswith(outer[0]) for key in inner):
            return
        yield (inner := {key.removeprefix(outer[0]): name for key, name in inner.items()})


def _unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


def _plain(name: str) -> str:
    return _ADAPTER.sub(r"\1", _PEFT.sub("", _unwrapped(name)))


def _by_form(names: Iterable[str], form: Callable[[str], str]) -> dict[str, str]:
    forms = {name: form(name) for name in names}
    counts = Counter(forms.values())
    return {key: name for name, key in forms.items() if counts[key] == 1}


def every_tensor(network: nn.Module) -> Weights:
    """The state dict, with the frozen base that an adapter's leaves out."""
    state, tensors = network.state_dict(), Weights()
    for prefix, layer in network.named_modules(remove_duplicate=False):
        parameters = layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
        buffers = layer.named_buffers(prefix, recurse=False, remove_duplicate=False)
        tensors |= {name: each.detach() for name, each in parameters}
        tensors |= {name: each for name, each in buffers if name in state}
    return tensors | state


def model_names(weights: Weights, network: nn.Module, any_size: int = -1) -> dict[str, str]:
    """The `network`'s name for each of the recorded tensors.

    A list is named only where the shapes leave one reading. A length of `any_size` in the model
    fits all.
    """
    state = every_tensor(network)
    if not is_list(weights):
        return matched(weights, state)
    places = sorted(weights, key=lambda place: int(place.partition(" ")[0]))

    def fits(place: int, name: str) -> bool:
        if (name := name if name in state else name.replace(UNUSED, ".")) not in state:
            return False
        given, wanted = weights[places[place]].shape or (1,), state[name].shape or (1,)
        sizes = zip(given, wanted, strict=False)
        return len(given) == len(wanted) and all(size in (own, any_size) for own, size in sizes)

    whole = list(network.state_dict())
    usual = (tuple(names) for names in _usual_parts(network) if len(names) == len(places))
    readings = {names for names in usual if all(fits(*each) for each in enumerate(names))}
    if not readings and len(places) == len(whole):
        readings = {tuple(whole)}  # Loading them then says which shape is wrong.
    readings = readings or _in_order(len(places), whole, fits)
    if len(readings) == 1:
        return dict(zip(places, readings.pop(), strict=True))
    fit = "fit several parts of the model" if readings else "do not fit the model"
    raise InputError(
        f"The weights are a list of {len(places):,} tensors without names, and {fit}, which has "
        f"{len(whole):,}.",
        "Check --model. If it is right, record a dict of tensors by name.",
    )


def _usual_parts(network: nn.Module) -> Iterator[list[str]]:
    """What federated jobs send: all, the parameters, the trained ones, FedBN's, or an adapter."""
    whole, parameters = list(network.state_dict()), dict(network.named_parameters())
    yield whole
    if len(every := list(every_tensor(network))) > len(whole):
        yield every
        yield _with_original_heads(every, whole)
    yield list(parameters)
    yield [name for name, each in parameters.items() if each.requires_grad]
    layers = network.named_modules(remove_duplicate=False)
    norms = {name for name, each in layers if isinstance(each, nn.modules.batchnorm._BatchNorm)}
    yield [name for name in whole if name.rpartition(".")[0] not in norms]
    yield [name for name in whole if "bn" not in name]
    for prefix, layer in network.named_modules():
        if getattr(type(layer), "__module__", "").startswith("peft.peft_model"):
            for names in _adapter_parts(layer):
                inside = (f"{prefix}.{name}".lstrip(".") for name in names)
                yield list(matched(inside, whole).values())


def _with_original_heads(every: list[str], trained: list[str]) -> list[str]:
    names = []
    for layer, group in groupby(every, lambda name: name.partition(".")[0]):
        own = list(group)
        if {*own} <= {*trained}:
            names += [name.replace(f"{layer}.", f"{layer}{UNUSED}", 1) for name in own]
        names += own
    return names


def _adapter_parts(model: nn.Module) -> Iterator[list[str]]:
    from peft import get_peft_model_state_dict

    adapter = model.active_adapter
    # Left to decide on the embeddings, peft would ask the hub.
    for embedded in (False, True):
        with warnings.catch_warnings(action="ignore"):
            saved = get_peft_model_state_dict(model, None, adapter, save_embedding_layers=embedded)
        yield list(saved)


def _in_order(count: int, names: list[str], fits: Callable[..., bool]) -> set[tuple[str, ...]]:
    """The earliest and the latest choice of names. If they agree, there is no other."""

    def choose(places: Sequence[int], left: Iterator[str]) -> tuple[str, ...]:
        return tuple(next((name for name in left if fits(place, name)), "") for place in places)

    earliest = choose(range(count), iter(names))
    latest = choose(range(count)[::-1], reversed(names))[::-1]
    return {earliest, latest} if all(earliest) else set()
