"""Holds what is dear to compute and too large for the cache, for as long as one command runs."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from io import BufferedRandom
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

T = TypeVar("T")

_MOST_OF_THE_DISK, _MOST_REMEMBERED = 0.25, 2


class Scratch:
    """Rows of numbers in a file that has no name, and so goes with the process.

    Gradients tell of their records, so it lies in the run's private `folder`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._places = folder, dict[object, int]()
        self._remembered: dict[object, Any] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def put(self, key: object, row: torch.Tensor) -> None:
        """Once it is full, the rows that it has stay: each attack reads them all in turn."""
        if (place := self._file.seek(0, 2)) + row.nbytes <= self._room:
            self._file.write(row.numpy().data)
            self._places[key] = place

    def read(self, key: object, into: torch.Tensor) -> None:
        self._file.seek(self._places[key])
        self._file.readinto(into.numpy().data)

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """`compute()`, or what it gave before. The last few values stay in memory."""
        value = self._remembered.pop(key) if key in self._remembered else compute()
        self._remembered = dict([*self._remembered.items(), (key, value)][-_MOST_REMEMBERED:])
        return cast(T, value)

    @cached_property
    def _file(self) -> BufferedRandom:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    @cached_property
    def _room(self) -> float:
        return _MOST_OF_THE_DISK * shutil.disk_usage(self._folder).free
