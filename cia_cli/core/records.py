"""Labelled records, as training and attacks see them."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from cia_cli.base.arrays import Ints
from cia_cli.base.hashing import digest

Rows = slice | Ints | torch.Tensor
Inputs = torch.Tensor | Mapping[str, torch.Tensor]
"""One tensor, or several by name."""
IGNORED = -100
"""The label of a token or pixel that has no loss, as in torch and transformers."""
MASK = "attention_mask"


@dataclass(frozen=True, eq=False)
class Records:
    """Tensors with a row for each record, and nothing that says where a record came from."""

    stored: torch.Tensor
    """The inputs. Pictures stay bytes until they are used, which takes a quarter of the memory."""
    labels: torch.Tensor
    """A class for each record, or a row of flags, numbers or tokens, or a map of classes."""
    fields: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Further inputs, such as a mask. By default the model takes them as keywords."""
    name: str = ""
    """That of the stored inputs, where there are several."""

    @classmethod
    def unlabelled(cls, inputs: Inputs) -> "Records":
        """With blank labels. `inputs` is one tensor, or several by name."""
        named = {"": inputs} if isinstance(inputs, torch.Tensor) else dict(inputs)
        stored = named.pop(name := next(iter(named)))
        return cls(stored, torch.zeros(len(stored), dtype=torch.int64), named, name)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows) -> "Records":
        return self._each(lambda tensor: tensor[rows])

    def __add__(self, other: "Records") -> "Records":
        fields = {name: torch.cat([own, other.fields[name]]) for name, own in self.fields.items()}
        stored = torch.cat([self.stored, other.stored])
        return Records(stored, torch.cat([self.labels, other.labels]), fields, self.name)

    @property
    def inputs(self) -> torch.Tensor:
        """What the model takes. Pixels are scaled to [-1, 1]."""
        if self.stored.dtype != torch.uint8:
            return self.stored
        return self.stored.to(torch.float32, memory_format=torch.channels_last).div_(127.5).sub_(1)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.stored, self.labels, *sorted(self.fields.items()))

    @cached_property
    def hashes(self) -> NDArray[np.bytes_]:
        """A hash of each record's content."""
        tensors = self.stored, self.labels, *(self.fields[name] for name in sorted(self.fields))
        rows = zip(*(tensor.numpy() for tensor in tensors), strict=True)
        each = (hashlib.blake2b(b"".join(x.tobytes() for x in row), digest_size=16) for row in rows)
        return np.array([one.digest() for one in each], dtype="S16")

    def to(self, device: torch.device) -> "Records":
        """A copy on that `device`."""
        return self._each(lambda tensor: tensor.to(device))

    def batches(self, size: int) -> list["Records"]:
        """In order, `size` at a time."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    def _each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Records":
        fields = {name: change(tensor) for name, tensor in self.fields.items()}
        return Records(change(self.stored), change(self.labels), fields, self.name)


def lengths_of(mask: torch.Tensor) -> torch.Tensor:
    """For each row of an attention mask: how many positions there are up to its last token."""
    return ((mask != 0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(dim=1)
