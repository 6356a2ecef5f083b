"""Tensors that stay on disk for as long as one command needs them."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

import torch

_MOST_OF_THE_DISK = 0.25


class Holding:
    """They are in a file without a name, which no other command can remove and no crash leaves."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._room = _MOST_OF_THE_DISK * shutil.disk_usage(folder).free
        self._places: dict[str, dict[str, tuple[int, torch.Size, torch.dtype]]] = {}

    def __contains__(self, entry: str) -> bool:
        return entry in self._places

    def has_room(self, size: int) -> bool:
        """Whether so many more bytes would leave most of the disk to others."""
        return self._file.seek(0, 2) + size <= self._room

    def put(self, entry: str, tensors: Mapping[str, torch.Tensor]) -> None:
        places = {}
        for name, tensor in tensors.items():
            places[name] = self._file.seek(0, 2), tensor.shape, tensor.dtype
            self._file.write(_bytes_of(tensor.detach().cpu().contiguous()))
        self._file.flush()
        self._places[entry] = places

    def read(self, entry: str, name: str) -> torch.Tensor:
        place, shape, dtype = self._places[entry][name]
        self._file.seek(place)
        self._file.readinto(_bytes_of(tensor := torch.empty(shape, dtype=dtype)))
        return tensor

    def read_all(self, entry: str) -> dict[str, torch.Tensor]:
        return {name: self.read(entry, name) for name in self._places[entry]}


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    # A tensor with one number or none counts as contiguous whatever its strides are.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
