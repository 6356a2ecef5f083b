"""Names the tensors of a list, which may hold only the part of a model that is federated."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from torch import Tensor, nn

from cia_cli.base.errors import InputError
from cia_cli.core.weights import Weights
from cia_cli.models.names import UNUSED, matched

_REMEDY = "Check --model. If it is right, record a dict of tensors by name."


def every_tensor(network: nn.Module) -> Weights:
    """The state dict, with the frozen base that an adapter's leaves out."""
    state, tensors = network.state_dict(), Weights()
    for prefix, layer in network.named_modules(remove_duplicate=False):
        parameters = layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
        buffers = layer.named_buffers(prefix, recurse=False, remove_duplicate=False)
        tensors |= {name: each.detach() for name, each in parameters}
        tensors |= {name: each for name, each in buffers if name in state}
    return tensors | state


def names_of_list(tensors: Sequence[Tensor], network: nn.Module, any_size: int = -1) -> list[str]:
    """Only where the shapes leave one reading. A length of `any_size` in the model fits all."""
    state = every_tensor(network)

    def fits(place: int, name: str) -> bool:
        if (name := name if name in state else name.replace(UNUSED, ".")) not in state:
            return False
        given, wanted = tensors[place].shape or (1,), state[name].shape or (1,)
        sizes = zip(given, wanted, strict=False)
        return len(given) == len(wanted) and all(size in (own, any_size) for own, size in sizes)

    whole = list(network.state_dict())
    readings = {
        tuple(names)
        for names in _usual_parts(network)
        if len(names) == len(tensors) and all(fits(place, name) for place, name in enumerate(names))
    }
    if not readings and len(tensors) == len(whole):
        return whole  # Loading them then says which shape is wrong.
    readings = readings or _in_order(len(tensors), whole, fits)
    if len(readings) == 1:
        return list(readings.pop())
    fit = "fit several parts of the model" if readings else "do not fit the model"
    raise InputError(
        f"The weights are a list of {len(tensors):,} tensors without names, and {fit}, which has "
        f"{len(whole):,}.",
        _REMEDY,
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
    for embeddings in (False, True):
        with warnings.catch_warnings(action="ignore"):
            saved = get_peft_model_state_dict(
                model, None, adapter, save_embedding_layers=embeddings
            )
        yield list(saved)


def _in_order(
    count: int, names: list[str], fits: Callable[[int, str], bool]
) -> set[tuple[str, ...]]:
    """The earliest and the latest choice of names. If they agree, there is no other."""

    def choose(places: Sequence[int], left: Iterator[str]) -> tuple[str, ...]:
        return tuple(next((name for name in left if fits(place, name)), "") for place in places)

    earliest = choose(range(count), iter(names))
    latest = choose(range(count)[::-1], reversed(names))[::-1]
    return {earliest, latest} if all(earliest) else set()
