"""Labelled records, as training and attacks see them."""

from dataclasses import dataclass
from functools import cached_property

import torch

from cia_cli.arrays import Ints
from cia_cli.hashing import digest

Rows = slice | Ints | torch.Tensor


@dataclass(frozen=True, eq=False)
class Records:
    """Inputs and labels, and nothing that says where a record came from."""

    stored: torch.Tensor
    """Pictures stay bytes until they are used, which takes a quarter of the memory."""
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows) -> "Records":
        return Records(self.stored[rows], self.labels[rows])

    @property
    def inputs(self) -> torch.Tensor:
        """What the model takes. Pixels are scaled to [-1, 1]."""
        if self.stored.dtype != torch.uint8:
            return self.stored
        return self.stored.to(torch.float32, memory_format=torch.channels_last).div_(127.5).sub_(1)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.stored, self.labels)

    def to(self, device: torch.device) -> "Records":
        return Records(self.stored.to(device), self.labels.to(device))

    def batches(self, size: int) -> list["Records"]:
        return [self[start : start + size] for start in range(0, len(self), size)]
