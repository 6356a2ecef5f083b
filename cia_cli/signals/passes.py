"""Gives each record's gradient. An adapter's is small and dear, so it is kept for other attacks."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from io import BufferedRandom
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records, Rows
from cia_cli.models.layout import mixes_records
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.signals.factors import Built
from cia_cli.signals.outputs import batches

T = TypeVar("T")

_MOST_OF_THE_DISK, _MOST_REMEMBERED = 0.25, 2
_MOST_OF_THE_MODEL = 0.02
_READ_AT_ONCE = 2**24


class Scratch:
    """Holds what is dear to compute and too large for the cache, for as long as one command runs.

    Its rows of numbers are in a file that has no name, and so goes with the process. Gradients
    tell of their records, so that file lies in the run's private `folder`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._places = folder, dict[object, int]()
        self._remembered: dict[object, Any] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def put(self, key: object, row: torch.Tensor) -> None:
        """Once it is full, the rows that it has stay: each attack reads them all in turn."""
        if (place := self._file.seek(0, 2)) + row.nbytes <= self._room:
            self._file.write(row.contiguous().numpy().data)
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


@dataclass(frozen=True)
class KeptPass:
    """Gradients in half precision, kept or not, so that no result depends on which."""

    rows: torch.Tensor
    """For each record: the entries of each tensor, over that tensor's power of two."""
    shapes: dict[str, torch.Size]
    device: torch.device

    @classmethod
    def of(cls, forward: Pass, shapes: dict[str, torch.Size]) -> "KeptPass":
        parts = [forward.scales.float().reshape(-1, 1).view(torch.float16)]
        for name in shapes:
            built = torch.cat([part.built() for part in forward.gradients(name)]).flatten(1).cpu()
            power = torch.frexp(built.abs().amax(dim=1, keepdim=True)).exponent.clamp_min(-100)
            parts += [power.half(), torch.ldexp(built, -power).half()]
        return cls(torch.cat(parts, dim=1), shapes, forward.outputs.device)

    @property
    def scales(self) -> torch.Tensor:
        """As `Pass.scales`."""
        packed = self.rows[:, :2].flatten().clone()
        return packed.view(torch.float32).double().clamp_min(torch.finfo(torch.float32).tiny)

    def gradients(self, name: str) -> Iterator[Built]:
        parts = self.rows[:, 2:].split([1 + shape.numel() for shape in self.shapes.values()], dim=1)
        part = parts[list(self.shapes).index(name)].to(self.device, torch.float32)
        yield Built((part[:, 1:] * part[:, :1].exp2()).unflatten(1, self.shapes[name]))


def is_adapted(network: nn.Module) -> bool:
    """Whether only an adapter or a head trains, on a large model that stays as it is."""
    trained = trained_tensors(network).values()
    tables = (layer for layer in network.modules() if isinstance(layer, nn.Embedding))
    entries = sum(each.numel() for each in network.parameters())
    return not (
        sum(each.numel() for each in trained) > _MOST_OF_THE_MODEL * entries
        or any(table.weight.requires_grad for table in tables)
        or any(each.ndim > 2 for each in trained)
        or mixes_records(network)
    )


class Passes:
    """The passes of one network. They are kept in `scratch`, where `key` tells it from others."""

    def __init__(
        self, network: nn.Module, runtime: Runtime, scratch: Scratch | None = None, key: str = ""
    ) -> None:
        self.network, self.runtime, self._scratch, self._key = network, runtime, scratch, key
        self._trained, self.keeps = trained_tensors(network), scratch is not None

    def over(self, records: Records, probed: Pass) -> Iterator[tuple[Rows, Pass | KeptPass]]:
        """For the tensors that were `probed`. They come with their rows, in any order."""
        size = probed.batch_size(self.runtime.largest_batch)
        if self._scratch is None:
            for rows, batch in batches(records, size, self.runtime):
                yield rows, Pass(self.network, probed.tensors, batch)
            return
        shapes = {name: probed.shape(name) for name in self._trained}
        width = 2 + sum(1 + shape.numel() for shape in shapes.values())
        keys = [(self._key, each) for each in records.hashes.tolist()]
        is_kept = np.array([key in self._scratch for key in keys])
        kept, lacking = (torch.from_numpy(np.flatnonzero(each)) for each in (is_kept, ~is_kept))
        for some in kept.split(max(_READ_AT_ONCE // width, 1)) if len(kept) else ():
            read = torch.empty(len(some), width, dtype=torch.float16)
            for row, into in zip(some.tolist(), read, strict=True):
                self._scratch.read(keys[row], into)
            yield some, KeptPass(read, shapes, self.runtime.device)
        for rows, batch in batches(records[lacking], size, self.runtime):
            made = KeptPass.of(Pass(self.network, self._trained, batch), shapes)
            for row, values in zip(lacking[rows].tolist(), made.rows, strict=True):
                self._scratch.put(keys[row], values)
            yield lacking[rows], made
