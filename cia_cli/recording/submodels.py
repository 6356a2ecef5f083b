"""Tells the updates of sites with a lower rank or width, which train a part of each tensor."""

import torch

from cia_cli.base.hashing import digest
from cia_cli.core.weights import Weights, leading
from cia_cli.schema.manifest import UpdateKind

# The cosine that a trained part keeps with where it began. With other rows it has about none.
_RELATED = 0.2
# So many units, and such a share of a layer's, are seldom all dead and all at its end.
_FEWEST_UNITS, _LEAST_SHARE = 4, 1 / 8


def trimmed(start: Weights, sent: Weights, kind: UpdateKind) -> Weights:
    """Without the last units of a layer, if they were only filled in from the `start`.

    Nothing then changes in its last rows, nor in as many of the last columns of a layer after it.
    """
    whole = {n: t for n, t in sent.items() if n in start and t.is_same_size(start[n])}
    idle = {
        (name, axis): _idle_end(each, start[name] if kind == "weights" else None, axis)
        for name, each in whole.items()
        for axis in range(min(each.ndim, 2))
    }
    rows, columns = (
        {
            (whole[n].shape[a], end)
            for (n, a), end in idle.items()
            if a == axis and whole[n].ndim > 1
        }
        for axis in (0, 1)
    )
    cuts = {(n, end) for n, end in rows & columns if end >= max(_FEWEST_UNITS, _LEAST_SHARE * n)}
    parts = dict(sent)
    for (name, axis), end in idle.items():
        if (size := whole[name].shape[axis], end) in cuts:
            parts[name] = parts[name].narrow(axis, 0, size - end).contiguous()
    return parts


def submodel_of(start: Weights, sent: Weights, kind: UpdateKind) -> str | None:
    """A digest of the rows and columns that a site with a lower rank or width has, if it is one.

    It sends only the first of them, or zeros in place of the rest.
    """
    shapes = {
        n: tuple(t.shape) for n, t in sent.items() if n in start and t.shape != start[n].shape
    }
    if kind != "weights":
        return digest(shapes) if shapes else None
    matrices = {n: (t, leading(start[n], t)) for n, t in sent.items() if n in start and t.ndim > 1}
    padded = {
        name: _lines(end)
        for name, (end, first) in matrices.items()
        if not end.all() and (_lines(first) > _lines(end)).any()
    }
    if not (shapes or padded):
        return None
    if _are_related([pair for name, pair in matrices.items() if name in shapes or name in padded]):
        return digest(shapes, padded)
    if shapes:
        raise ValueError("its smaller tensors are not the first rows and columns of the model's")
    return None


def _idle_end(sent: torch.Tensor, start: torch.Tensor | None, axis: int) -> int:
    """How many of its last rows or columns are as in the `start`, or zero if there is none."""
    before = sent.new_zeros(()).expand_as(sent) if start is None else start
    # The last alone rules out most tensors at no cost.
    if not sent.numel() or (sent.select(axis, -1) != before.select(axis, -1)).any():
        return 0
    moved = (sent != before).movedim(axis, 0).reshape(sent.shape[axis], -1).any(dim=1)
    return int(moved.flip(0).int().argmax())


def _lines(tensor: torch.Tensor) -> torch.Tensor:
    """Which of its rows, and then which of its columns, hold anything but zeros."""
    filled = tensor.reshape(*tensor.shape[:2], -1).any(dim=2)
    return torch.cat([filled.any(dim=1), filled.any(dim=0)])


def _are_related(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """For pairs of a trained tensor and its start. What began at zero cannot tell."""
    if not (telling := [(end[end != 0], first[end != 0]) for end, first in pairs if first.any()]):
        return True
    ends, firsts = (torch.cat(side).float() for side in zip(*telling, strict=True))
    return bool(torch.cosine_similarity(ends, firsts, dim=0) > _RELATED)
