"""Labelled records, as training and attacks see them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from cia_cli.base.arrays import Ints
from cia_cli.base.hashing import digest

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

    def __add__(self, other: "Records") -> "Records":
        stored = torch.cat([self.stored, other.stored])
        return Records(stored, torch.cat([self.labels, other.labels]))

    @property
    def inputs(self) -> torch.Tensor:
        """What the model takes. Pixels are scaled to [-1, 1]."""
        if self.stored.dtype != torch.uint8:
            return self.stored
        return self.stored.to(torch.float32, memory_format=torch.channels_last).div_(127.5).sub_(1)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.stored, self.labels)

    @cached_property
    def hashes(self) -> NDArray[np.bytes_]:
        """A hash of each record's content."""
        pairs = zip(self.stored.numpy(), self.labels.numpy(), strict=True)
        each = (hashlib.blake2b(x.tobytes() + y.tobytes(), digest_size=16) for x, y in pairs)
        return np.array([one.digest() for one in each], dtype="S16")

    def to(self, device: torch.device) -> "Records":
        return Records(self.stored.to(device), self.labels.to(device))

    def batches(self, size: int) -> list["Records"]:
        return [self[start : start + size] for start in range(0, len(self), size)]
