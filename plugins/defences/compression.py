"""A client sends only a share of its update, or rounds it.

What is not sent counts as no change, and is not kept.
"""

import math
from dataclasses import dataclass

import torch

from cia_cli.plugin import Safeguard

from . import QuantisationOptions, SparseOptions


@dataclass
class TopK(Safeguard):
    options: SparseOptions

    def send(self, change: torch.Tensor) -> torch.Tensor:
        return _keep_highest(change, change.abs(), self.options.keep)


@dataclass
class RandomK(Safeguard):
    options: SparseOptions

    def send(self, change: torch.Tensor) -> torch.Tensor:
        return _keep_highest(change, torch.rand_like(change), self.options.keep)


def _keep_highest(change: torch.Tensor, ranks: torch.Tensor, share: float) -> torch.Tensor:
    kept = ranks.topk(math.ceil(share * len(change)), sorted=False).indices
    return torch.zeros_like(change).index_copy(0, kept, change[kept])


@dataclass
class Quantisation(Safeguard):
    """Stochastic rounding, which leaves an update's expected value as it is."""

    options: QuantisationOptions

    def send(self, change: torch.Tensor) -> torch.Tensor:
        step: torch.Tensor = change.abs().max() / (2 ** (self.options.bits - 1) - 1)
        return (change / step + torch.rand_like(change)).floor() * step if step else change
