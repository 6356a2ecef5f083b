"""The models at which gradients are taken, and those that they are matched with."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from cia_cli.plugin import AttackContext, Records, Round

Weights = dict[str, torch.Tensor]
Loader = Callable[[], Weights]

_ROUNDS_SERVED, _MOST_CHANGE_IN_LOSS = 3, 0.1
_DECAY_STRIDE = 7
# Of the update's length. Less than this is taken for the estimate's own error.
_LEAST_DECAY = 0.1


def halfway(rounds: Sequence[Round]) -> Loader:
    """A gradient there is nearest to all that a record had during those rounds."""

    def load() -> Weights:
        start, end = rounds[0].start(), rounds[-1].result()
        floats = (name for name, each in start.items() if each.is_floating_point())
        return end | {name: start[name].lerp(end[name], 0.5) for name in floats}

    return load


def gradient_points(
    context: AttackContext, rounds: Sequence[Round], members: Records
) -> list[Loader]:
    """Halfway through each round. While an adapter learns slowly, one pass serves three rounds.

    A record's gradient turns as the model fits it, so the `members`' loss must be about the same.
    """
    points = [halfway([round]) for round in rounds]
    # Sites of different ranks have a round each, under one number, and each has its own model.
    is_one_model = len({round.number for round in rounds}) == len(rounds)
    if not (context.signals.is_adapted and len(members) and is_one_model):
        return points

    def loss(load: Loader) -> float:
        return float(context.signals.losses(load(), members).mean())

    for first in range(0, len(rounds), _ROUNDS_SERVED):
        served = slice(first, first + _ROUNDS_SERVED)
        there = loss(shared := halfway(rounds[served]))
        is_near = partial(math.isclose, there, rel_tol=_MOST_CHANGE_IN_LOSS)
        points[served] = [shared if is_near(loss(own)) else own for own in points[served]]
    return points


def without_decay(start: Weights, load: Loader) -> Loader:
    """The loader of the model that `load` gives, as if weight decay had not shrunk it.

    Decay adds a multiple of the starting weights. That hides nothing, since the attacker knows
    them, but left in, it fills the quiet directions on which whitening relies.
    """
    end = load()
    # Frozen tensors do not decay, though averaging may round them.
    floats = (name for name, each in start.items() if each.is_floating_point())
    moved = [n for n in floats if not torch.allclose(_some(start[n]), _some(end[n]), 1e-6, 0)]
    # Matrices only: BatchNorm's statistics do not decay, and move far more than weights.
    if not (names := [name for name in moved if start[name].ndim > 1]):
        return load
    before, after = (torch.cat([_some(model[name]) for name in names]) for model in (start, end))
    change = before - after
    # The records move most weights little, and either way, so the median sees only the decay.
    shrinkage = float((change / before)[before != 0].nanmedian())
    if not shrinkage * before.norm() > _LEAST_DECAY * change.norm():
        return load
    return lambda: {n: w + shrinkage * start[n] if n in moved else w for n, w in load().items()}


def _some(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[::_DECAY_STRIDE]
