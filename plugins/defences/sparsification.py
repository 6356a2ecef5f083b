"""A client sends only a share of its update. The rest counts as no change, and is not kept."""

import math
from dataclasses import dataclass

import torch

from cia_cli.plugin import Safeguard

from . import SparseOptions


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
