"""Tensors on disk, keyed by everything that they were computed from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from cia_cli.base.files import write_atomically
from cia_cli.base.hashing import digest
from cia_cli.core.records import Records

Tensors = dict[str, torch.Tensor]


def serialised(tensors: Tensors) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain)


@dataclass(frozen=True)
class Cache:
    """A key is anything that `digest` takes: pass the content itself, never a name for it."""

    folder: Path

    def get(self, key: object) -> Tensors | None:
        """The entry, or None if it is absent or damaged."""
        try:
            entry = safetensors.torch.load(self._path(key).read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            return None
        checksum = entry.pop("__checksum__", torch.empty(0))
        return entry if checksum.tolist() == _checksum(entry).tolist() else None

    def put(self, key: object, tensors: Tensors) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry = {**tensors, "__checksum__": _checksum(tensors)}
        write_atomically(self._path(key), serialised(entry))

    def get_or_compute(self, key: object, compute: Callable[[], Tensors]) -> Tensors:
        if (entry := self.get(key)) is None:
            entry = compute()
            self.put(key, entry)
        return entry

    def by_record(
        self, key: object, records: Records, compute: Callable[[Records], torch.Tensor]
    ) -> torch.Tensor:
        """A row for each record. Only those that the entry lacks are computed, and added to it."""
        key, kind = digest(key), records.hashes.dtype
        entry = self.get(key) or {}
        known = entry["hashes"].numpy().view(kind) if entry else np.empty(0, kind)
        wanted, rows = np.unique(records.hashes, return_index=True)
        if (lacking := ~np.isin(wanted, known)).any():
            values = compute(records[rows[lacking]])
            values = torch.cat([entry["values"], values]) if entry else values
            known = np.concatenate([known, wanted[lacking]])
            entry = {"hashes": torch.from_numpy(known.view(np.uint8)), "values": values}
            self.put(key, entry)
        order = known.argsort()
        return entry["values"][order[np.searchsorted(known, records.hashes, sorter=order)]]

    def _path(self, key: object) -> Path:
        return self.folder / f"{digest(key)}.safetensors"


def _checksum(tensors: Tensors) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(digest(tensors))), dtype=torch.uint8)
