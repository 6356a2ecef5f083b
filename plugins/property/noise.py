"""Reads words off an embedding's rows through noise, by the direction in which they moved.

A text moves the rows of all its words in about one direction, which is one of few. So each row is
held against some such moves, in the few dimensions that they span, where noise has little room.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import normalize

from cia_cli.plugin import Floats, Observation, ObserverContext, Records

_TEXTS, _DIMENSIONS = 16, 5
# A move's length, in the noise's standard deviations, and its spread among the words of one text.
_LENGTHS, _SPREAD = 1.5 * 2.0 ** torch.arange(7), 0.3
_SUREST = 50


@dataclass(frozen=True)
class Moves:
    by_move: Floats
    """Rows x moves: the likelihood of a row's change under that move, over that under noise."""

    @classmethod
    def read(
        cls, context: ObserverContext, observation: Observation, own: Records, deviation: float
    ) -> "Moves":
        assert context.embedding is not None
        directions = _directions(context, observation, own)
        basis = torch.linalg.svd(directions, full_matrices=False).Vh[:_DIMENSIONS].T
        rows = (observation.change(context.embedding) @ basis / deviation).double()
        moves = (normalize(directions @ basis)[:, None] * _LENGTHS[:, None]).flatten(0, 1).double()
        variances = 1 + (_SPREAD * moves.norm(dim=1)).square()
        under_moves = (
            torch.cdist(rows, moves).square() / variances + basis.shape[1] * variances.log()
        )
        logs = (rows.square().sum(dim=1, keepdim=True) - under_moves) / 2
        # Far beyond the noise, only the ratios between the moves matter.
        logs -= (logs.amax(dim=1, keepdim=True) - _SUREST).clamp_min(0)
        return cls(logs.exp().numpy())

    @property
    def any(self) -> Floats:
        """For each row: the same under any move."""
        return np.asarray(self.by_move.mean(axis=1))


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
