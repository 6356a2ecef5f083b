"""Labelled records, as training and attacks see them."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from cia_cli.base.arrays import Ints
from cia_cli.base.hashing import digest
from cia_cli.base.streamed import Streamed, blocks, joined, mapped, places_of

Rows = slice | Ints | torch.Tensor
Inputs = torch.Tensor | Mapping[str, torch.Tensor]
"""One tensor, or several by name."""
IGNORED = -100
"""The label of a token or pixel that has no loss, as in torch and transformers."""
MASK = "attention_mask"


@dataclass
class _Known:
    """What has been computed of some records' content."""

    versions: tuple[int, ...]
    """torch's counts of the changes to their tensors, when this was so."""
    hashes: NDArray[np.bytes_] | None = None
    fingerprint: str | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Those of any selection from one source, by a digest of its hashes."""


@dataclass(frozen=True, eq=False)
class Records:
    """Tensors with a row for each record, and nothing that says where a record came from."""

    stored: torch.Tensor
    """The inputs. Pictures stay bytes until they are used, which takes a quarter of the memory.

    Many pictures stream: they are decoded whenever their values are used, so use them by the batch.
    """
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
        chosen = self._each(lambda t: t.selected(rows) if isinstance(t, Streamed) else t[rows])
        hashes = self._known.hashes
        if hashes is None or (places := places_of(rows)) is None:
            return chosen
        return self._passing_on(hashes[places], chosen)

    def __add__(self, other: "Records") -> "Records":
        fields = {name: joined(own, other.fields[name]) for name, own in self.fields.items()}
        stored, labels = joined(self.stored, other.stored), torch.cat([self.labels, other.labels])
        both = Records(stored, labels, fields, self.name)
        known = [each._known.hashes is not None for each in (self, other)]
        # To hash a few further records is cheaper than to decode all the others again.
        worthwhile = all(known) or (any(known) and isinstance(stored, Streamed))
        if worthwhile and self._kind == other._kind:
            return self._passing_on(np.concatenate([self.hashes, other.hashes]), both)
        return both

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one record's `inputs`."""
        return tuple(self.stored.shape[1:])

    @property
    def nbytes(self) -> int:
        """The memory that they take after `to`, with every picture decoded."""
        return sum(tensor.nbytes for tensor in self._tensors)

    @property
    def inputs(self) -> torch.Tensor:
        """What the model takes. Pixels are scaled to [-1, 1]."""
        stored = self.stored.whole() if isinstance(self.stored, Streamed) else self.stored
        if stored.dtype != torch.uint8:
            return stored
        return stored.to(torch.float32, memory_format=torch.channels_last).div_(127.5).sub_(1)

    @property
    def fingerprint(self) -> str:
        known = self._known
        if known.fingerprint is None:
            key = "" if known.hashes is None else digest(known.hashes.tobytes(), self._kind)
            if not (found := known.fingerprints.get(key)):
                found = digest(self.stored, self.labels, *sorted(self.fields.items()))
            known.fingerprints.update({key: found} if key else {})
            known.fingerprint = found
        return known.fingerprint

    @property
    def hashes(self) -> NDArray[np.bytes_]:
        """A hash of each record's content. A selection takes its own from these."""
        known = self._known
        if known.hashes is None:
            parts = (chain.from_iterable(b.cpu().numpy() for b in blocks(t)) for t in self._tensors)
            contents = (b"".join(x.tobytes() for x in row) for row in zip(*parts, strict=True))
            each = [hashlib.blake2b(content, digest_size=16).digest() for content in contents]
            known.hashes = np.array(each, dtype="S16")
        return known.hashes

    def to(self, device: torch.device) -> "Records":
        """A copy on that `device`, with every picture decoded."""
        return self._passing_on(self._known.hashes, self._each(lambda tensor: tensor.to(device)))

    def batches(self, size: int) -> list["Records"]:
        """In order, `size` at a time."""
        return [self[start : start + size] for start in range(0, len(self), size)]

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Records":
        """With `change(stored)`, which must treat each row alone. Pictures that stream stay so."""
        return replace(self, stored=mapped(self.stored, change))

    @property
    def _tensors(self) -> tuple[torch.Tensor, ...]:
        return self.stored, self.labels, *(self.fields[name] for name in sorted(self.fields))

    @property
    def _kind(self) -> object:
        return sorted(self.fields), [(str(t.dtype), tuple(t.shape[1:])) for t in self._tensors]

    @property
    def _known(self) -> _Known:
        """A tensor that is changed in place voids it, or the cache would answer for the old one."""
        versions = tuple(0 if each.is_inference() else each._version for each in self._tensors)
        known: _Known | None = vars(self).get("known")
        if known is None or known.versions != versions:
            known = vars(self)["known"] = _Known(versions)
        return known

    def _passing_on(self, hashes: NDArray[np.bytes_] | None, other: "Records") -> "Records":
        if hashes is not None:
            known = other._known
            known.hashes, known.fingerprints = hashes, self._known.fingerprints
        return other

    def _each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Records":
        fields = {name: change(tensor) for name, tensor in self.fields.items()}
        return Records(change(self.stored), change(self.labels), fields, self.name)


def lengths_of(mask: torch.Tensor) -> torch.Tensor:
    """For each row of an attention mask: how many positions there are up to its last token."""
    return ((mask != 0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(dim=1)
