"""What is dear to compute and too large for the cache, held for as long as one command runs."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from cia_cli.base.runtime import Runtime
from cia_cli.core.holding import Holding, Stored

T = TypeVar("T")

_MOST_ON_DISK = 16 * 10**9
_MOST_OF_THE_DEVICE = 0.25
_MOST_OF_THE_MEMORY, _MOST_REMEMBERED = 0.1, 2**29


class Scratch:
    """Its tensors are on the GPU, or in a file that has no name and so goes with the process.

    Gradients tell of their records, so that file lies in the run's private `folder`.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._on_device, self._in_memory = folder, 0, 0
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
        fits = on_disk and self._file.size + tensor.nbytes <= self._room_on_disk
        return self.store(tensor, runtime) if fits or self._fits_device(tensor, runtime) else None

    def store(self, tensor: torch.Tensor, runtime: Runtime) -> Stored:
        """For what cannot be done without. It takes as much of the disk as it needs."""
        if self._fits_device(tensor, runtime):
            self._on_device += tensor.nbytes
            # A view would keep the whole of what it is a part of.
            own = tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
            return lambda: own
        read, device = self._file.store(tensor), tensor.device
        return lambda: read().to(device)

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

    def _fits_device(self, tensor: torch.Tensor, runtime: Runtime) -> bool:
        return not tensor.is_cpu and self._on_device + tensor.nbytes <= self.room(runtime, False)

    @cached_property
    def _file(self) -> Holding:
        return Holding(self._folder or Path(tempfile.gettempdir()))

    @property
    def _room_on_disk(self) -> float:
        return min(self._file.room, _MOST_ON_DISK)
