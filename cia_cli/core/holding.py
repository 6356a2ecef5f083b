"""Tensors that stay on disk for as long as one command needs them."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from io import BufferedRandom
from pathlib import Path

import torch

Stored = Callable[[], torch.Tensor]
"""Gives a tensor back."""

_MOST_OF_THE_DISK = 0.25


class Holding:
    """They are in a file without a name, which no other command can remove and no crash leaves."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.room = _MOST_OF_THE_DISK * shutil.disk_usage(folder).free
        """The bytes that it can hold in all, and still leave most of the disk to others."""
        self.size = 0
        self._entries: dict[str, dict[str, Stored]] = {}

    def __contains__(self, entry: str) -> bool:
        return entry in self._entries

    def has_room(self, size: int) -> bool:
        return self.size + size <= self.room

    def store(self, tensor: torch.Tensor) -> Stored:
        place, self.size = self._file.seek(self.size), self.size + tensor.nbytes
        self._file.write(_bytes_of(tensor.detach().cpu().contiguous()))
        self._file.flush()
        return partial(_read, self._file, place, tensor.shape, tensor.dtype)

    def put(self, entry: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self._entries[entry] = {name: self.store(tensor) for name, tensor in tensors.items()}

    def read(self, entry: str, name: str) -> torch.Tensor:
        return self._entries[entry][name]()

    def read_all(self, entry: str) -> dict[str, torch.Tensor]:
        return {name: read() for name, read in self._entries[entry].items()}


def _read(file: BufferedRandom, place: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    file.seek(place)
    file.readinto(_bytes_of(tensor := torch.empty(shape, dtype=dtype)))
    return tensor


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    # A tensor with one number or none counts as contiguous whatever its strides are.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
