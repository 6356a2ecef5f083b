"""Relates what a client or a server hands over to the round's starting model."""

from collections import Counter

import torch

from cia_cli.core.weights import Weights, is_within, leading
from cia_cli.models.names import is_list, matched
from cia_cli.schema.manifest import UpdateKind

# Of a value. A mean of equal numbers differs from them by less.
_ROUNDING = 1e-5


def named_as(start: Weights, weights: Weights, may_be_smaller: bool = False) -> Weights:
    """All or some of the tensors of `start`, under its names as far as they can be told."""
    as_list = weights.keys() == set(map(str, range(len(weights))))
    if len(weights) < len(start) if as_list else is_list(start) and not is_list(weights):
        if _shapes(weights) - _shapes(start):
            raise ValueError("its tensors do not match the round's starting model")
        # Which they are takes the model to tell, so that is left to the audit.
        return {f"{n} of {len(weights)}": t for n, t in weights.items()} if as_list else weights
    names = matched(weights, start)
    if as_list and not is_list(start) and len(weights) == len(start):
        names = {str(place): name for place, name in enumerate(start)}
    fits = is_within if may_be_smaller else torch.Tensor.is_same_size
    for own, name in names.items():
        if name not in start or not fits(weights[own], start[name]):
            raise ValueError(f"its tensor '{own}' does not match the round's starting model")
    return {name: weights[own] for own, name in names.items()}


def is_part(whole: Weights, weights: Weights) -> bool:
    """Whether they are some of the `whole` model's tensors, or the leading parts of those."""
    try:
        named = named_as(whole, weights, may_be_smaller=True)
    except ValueError:
        return False
    return all(name in whole and _is_as_in(whole[name], each) for name, each in named.items())


def completed(earlier: Weights, weights: Weights) -> Weights:
    """With the tensors of the `earlier` model that they lack, if they are a part of that."""
    if len(weights) >= len(earlier) or is_list(weights):
        return weights
    named = {name: weights[own] for own, name in matched(weights, earlier).items()}
    fits = all(n in earlier and each.shape == earlier[n].shape for n, each in named.items())
    return earlier | named if fits else weights


def changes_only(start: Weights, sent: Weights, kind: UpdateKind) -> Weights:
    """Without the tensors that say no more than that they are as in `start`."""

    def changes(name: str, tensor: torch.Tensor) -> bool:
        if tensor.shape != start[name].shape:
            return True
        if kind == "weights":
            return not _is_as_in(start[name], tensor)
        return kind == "gradient" or bool(tensor.any())

    return {name: each for name, each in sent.items() if name not in start or changes(name, each)}


def unmoved(steady: Weights, start: Weights, result: Weights, changed: set[str]) -> Weights:
    """Those that no update has `changed` and that only rounding moves, at their first values.

    Averaging shifts the last digit of frozen tensors, which would have them stored every round.
    """
    if changed - start.keys():
        return {}

    def stays(name: str, first: torch.Tensor) -> bool:
        later = start[name], result[name]
        alike = all((each.dtype, each.shape) == (first.dtype, first.shape) for each in later)
        return alike and all(torch.allclose(each, first, _ROUNDING, atol=0) for each in later)

    firsts = {name: steady.get(name, start[name]) for name in (start.keys() & result) - changed}
    return {name: first for name, first in firsts.items() if stays(name, first)}


def _is_as_in(whole: torch.Tensor, part: torch.Tensor) -> bool:
    return part.equal(leading(whole, part).to(part.dtype))


def _shapes(weights: Weights) -> Counter[torch.Size]:
    return Counter(each.shape for each in weights.values())
