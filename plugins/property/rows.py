"""Reads the words of the others' batches off the embedding: a row moves only if its word is used.

Weight decay and noise move every row. Decay is along the row itself, and is taken out. Under noise,
a row counts if it moved further than noise would take it.
"""

import numpy as np
import torch
from scipy.stats import chi2
from torch.nn.functional import normalize

from cia_cli.plugin import Floats, Ints, Observation, ObserverContext, Records

_DECAY_ROUNDINGS = 4
# Most words are in no batch, so the shortest quarter of the moves is noise alone.
_QUIET_SHARE = 0.25
_FALSE_ALARMS = 1e-3
_TEXTS, _DIMENSIONS = 16, 5
# A move's length, in the noise's standard deviations, and its spread among the words of one text.
_LENGTHS, _SPREAD = 1.5 * 2.0 ** torch.arange(7), 0.3
_SUREST = 50


def used_rows(observation: Observation, name: str) -> tuple[Ints, float]:
    """And the standard deviation of the noise, or 0 if there is none."""
    table, change = observation.model[name], observation.change(name)
    rounding, variance = observation.rounding(name), 0.0
    moved = (change.abs() > rounding).any(dim=1)
    # A row of zeros, such as the padding's, does not decay.
    could_decay = table.any(dim=1)
    if moved[could_decay].all():
        along = (change * table).sum(dim=1) / table.square().sum(dim=1).clamp_min(1e-30)
        squares = (change - along[:, None] * table).square().sum(dim=1)
        moved = squares > (_DECAY_ROUNDINGS * rounding).square().sum(dim=1)
        if moved.all():
            width = table.shape[1] - 1
            variance = float(squares.quantile(_QUIET_SHARE)) / chi2.ppf(_QUIET_SHARE, width)
            moved = squares > variance * chi2.isf(_FALSE_ALARMS, width)
    return np.flatnonzero(moved.numpy()), float(variance**0.5)


def move_ratios(
    context: ObserverContext, observation: Observation, own: Records, deviation: float
) -> Floats:
    """Rows x moves: the likelihood of a row's change under that move, over that under noise.

    A text moves the rows of all its words in about one direction, which is one of few. So each row
    is held against some such moves, in the few dimensions that they span, where noise has little
    room.
    """
    assert context.embedding is not None
    directions = _directions(context, observation, own)
    basis = torch.linalg.svd(directions, full_matrices=False).Vh[:_DIMENSIONS].T
    rows = (observation.change(context.embedding) @ basis / deviation).double()
    moves = (normalize(directions @ basis)[:, None] * _LENGTHS[:, None]).flatten(0, 1).double()
    variances = 1 + (_SPREAD * moves.norm(dim=1)).square()
    under_moves = torch.cdist(rows, moves).square() / variances + basis.shape[1] * variances.log()
    logs = (rows.square().sum(dim=1, keepdim=True) - under_moves) / 2
    # Far beyond the noise, only the ratios between the moves matter.
    logs -= (logs.amax(dim=1, keepdim=True) - _SUREST).clamp_min(0)
    return np.asarray(logs.exp())


def _directions(context: ObserverContext, observation: Observation, own: Records) -> torch.Tensor:
    """How some of the attacker's own texts would move their words."""
    network = context.network(observation.model)
    table = network.get_parameter(str(context.embedding))
    some = own[(observation.number * _TEXTS + np.arange(_TEXTS)) % len(own)]
    layer = network.get_submodule(str(context.embedding).rpartition(".")[0])
    looked_up: list[torch.Tensor] = []
    layer.register_forward_hook(lambda layer, given, output: looked_up.append(output))
    with torch.enable_grad():
        (errors,) = torch.autograd.grad(context.losses(network, some).sum(), looked_up[:1])
    return normalize(-errors.reshape(_TEXTS, -1, table.shape[1]).sum(dim=1).cpu(), eps=1e-30)
