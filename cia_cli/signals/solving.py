"""Conjugate gradients, for systems that are too large to write down."""

from collections.abc import Callable

import torch
from torch import Tensor

from cia_cli.signals.moments import TINY

LinearMap = Callable[[Tensor], Tensor]


def solved(
    times: LinearMap,
    wanted: Tensor,
    steps: int,
    settled: float = 0,
    guess: LinearMap = Tensor.clone,
) -> Tensor:
    """For each row, the x with `times(x) = wanted`.

    It stops after so many `steps`, or once what is left is `settled` times what was wanted.
    `guess` solves a like system, and so speeds it up.
    """

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(dim=1, keepdim=True)

    scale = wanted.norm(dim=1, keepdim=True).clamp_min(TINY)
    found, left = torch.zeros_like(wanted), wanted / scale
    direction = guess(left)
    size = dot(left, direction)
    for _ in range(steps):
        if settled and (size < settled**2).all():
            break
        moved = times(direction)
        step = size / dot(direction, moved).clamp_min(TINY)
        found, left, before = found + step * direction, left - step * moved, size
        size = dot(left, guessed := guess(left))
        direction = guessed + size / before.clamp_min(TINY) * direction
    return torch.mul(found, scale)
