"""What is dear to compute and too large for the cache, held for as long as one command runs."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from io import BufferedRandom
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from cia_cli.base.runtime import Runtime

T = TypeVar("T")
Stored = Callable[[], torch.Tensor]
"""Gives a tensor back, on the device that it came from."""

_MOST_OF_THE_DISK, _MOST_ON_DISK = 0.25, 16 * 10**9
_MOST_OF_THE_DEVICE = 0.25
_MOST_OF_THE_MEMORY, _MOST_REMEMBERED = 0.1, 2**29


class Scratch:
    """Its tensors are on the GPU, or in a file that has no name and so goes with the process.

    Gradients tell of their records, so that file lies in the run's private `folder`.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._on_device, self._on_disk, self._in_memory = folder, 0, 0, 0
        self._remembered: dict[object, Any] = {}
        self._latest: dict[object, Any] = {}

    def another(self) -> "Scratch":
        """An empty one in the same place."""
        return Scratch(self._folder)

    def room(self, runtime: Runtime, on_disk: bool = True) -> float:
        """The bytes that it can hold in all."""
        on_device = _MOST_OF_THE_DEVICE * (runtime.room + self._on_device) * runtime.accelerated
        return on_device + (self._room_on_disk if on_disk else 0)

    def put(self, tensor: torch.Tensor, runtime: Runtime, on_disk: bool = True) -> Stored | None:
        """None once it is full. What it has then stays, since each attack reads it all in turn."""
        if not tensor.is_cpu and self._on_device + tensor.nbytes <= self.room(runtime, False):
            self._on_device += tensor.nbytes
            # A view would keep the whole of what it is a part of.
            own = tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
            return lambda: own
        if not on_disk or self._on_disk + tensor.nbytes > self._room_on_disk:
            return None
        place, self._on_disk = self._file.seek(self._on_disk), self._on_disk + tensor.nbytes
        self._file.write(_bytes_of(tensor.cpu().contiguous()))
        return partial(self._read, place, tensor.shape, tensor.dtype, tensor.device)

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, or what it gave before. For values that take little memory."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        return cast(T, self._remembered[key])

    def recalled(
        self, key: object, compute: Callable[[], T], size: Callable[[T], int], runtime: Runtime
    ) -> T:
        """As `once`, for as many large values as there is room for, and for the latest."""
        if key in (known := self._remembered | self._latest):
            return cast(T, known[key])
        del known
        self._latest = {}
        needed = self._in_memory + size(value := compute())
        if needed <= min(_MOST_OF_THE_MEMORY * runtime.room, _MOST_REMEMBERED):
            self._remembered[key], self._in_memory = value, needed
        else:
            self._latest = {key: value}
        return value

    def _read(
        self, place: int, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        self._file.seek(place)
        self._file.readinto(_bytes_of(tensor := torch.empty(shape, dtype=dtype)))
        return tensor.to(device)

    @cached_property
    def _file(self) -> BufferedRandom:
        file = tempfile.TemporaryFile(dir=self._place)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    @cached_property
    def _place(self) -> Path:
        folder = self._folder or Path(tempfile.gettempdir())
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    @cached_property
    def _room_on_disk(self) -> float:
        return min(_MOST_OF_THE_DISK * shutil.disk_usage(self._place).free, _MOST_ON_DISK)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
