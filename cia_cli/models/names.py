"""Matches the names of tensors across wrappers: torch.compile, DataParallel, Opacus and peft."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import product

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
