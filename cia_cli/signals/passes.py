"""Gives each record's gradient. An adapter's is small and dear, so it is kept for other attacks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records, Rows
from cia_cli.models.layout import mixes_records
from cia_cli.signals.backward import Pass, Tensors, trained_tensors
from cia_cli.signals.batching import batches
from cia_cli.signals.factors import Built

T = TypeVar("T")

_MOST_BYTES, _MOST_OF_THE_MODEL = 5 * 2**29, 0.02
_READ_AT_ONCE = 2**24


@dataclass
class Memory:
    """What was computed from a global model and records alone, until it is full."""

    entries: dict[object, Any] = field(default_factory=dict)
    room: int = _MOST_BYTES

    def keep(self, key: object, value: object, size: int) -> None:
        if size <= self.room:
            self.entries[key], self.room = value, self.room - size


@dataclass(frozen=True)
class KeptPass:
    """In half precision, whether or not it was kept, so that no result depends on that."""

    matrices: dict[str, tuple[torch.Tensor, torch.Tensor]]
    """For each tensor: records x outputs x inputs, and what each record's was divided by."""
    scales: torch.Tensor
    device: torch.device

    @classmethod
    def of(cls, forward: Pass, names: list[str]) -> "KeptPass":
        matrices = {}
        for name in names:
            built = torch.cat([part.built() for part in forward.gradients(name)])
            sizes = built.abs().amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)
            matrices[name] = (built / sizes).half().cpu(), sizes.cpu()
        return cls(matrices, forward.scales, forward.outputs.device)

    def gradients(self, name: str) -> Iterator[Built]:
        values, sizes = (each.to(self.device) for each in self.matrices[name])
        yield Built(values.float() * sizes)


class Passes:
    """The passes of one network. `key` tells it from others in the `memory`."""

    def __init__(
        self, network: nn.Module, runtime: Runtime, memory: Memory, key: Callable[[], str]
    ) -> None:
        self.network, self.runtime, self._memory = network, runtime, memory
        self._trained = trained_tensors(network)
        self._entries = sum(each.numel() for each in self._trained.values())
        tables = (layer for layer in network.modules() if isinstance(layer, nn.Embedding))
        self.keeps = not (
            self._entries > _MOST_OF_THE_MODEL * sum(each.numel() for each in network.parameters())
            or any(table.weight.requires_grad for table in tables)
            or mixes_records(network)
        )
        self._key = key() if self.keeps else None

    def over(
        self, records: Records, tensors: Tensors, size: int
    ) -> Iterator[tuple[Rows, Pass | KeptPass]]:
        """With their rows, in any order. `size` is the most records that go through at once."""
        if not self.keeps:
            for rows, batch in batches(records, size, self.runtime):
                yield rows, Pass(self.network, tensors, batch)
            return
        keys = [(self._key, each) for each in records.hashes.tolist()]
        is_kept = np.array([key in self._memory.entries for key in keys])
        kept, lacking = (torch.from_numpy(np.flatnonzero(each)) for each in (is_kept, ~is_kept))
        for some in kept.split(max(_READ_AT_ONCE // self._entries, 1)) if len(kept) else ():
            yield some, _joined([self._memory.entries[keys[row]] for row in some.tolist()])
        for rows, batch in batches(records[lacking], size, self.runtime):
            made = KeptPass.of(Pass(self.network, self._trained, batch), list(self._trained))
            for place, row in enumerate(lacking[rows].tolist()):
                self._memory.keep(keys[row], (made, place), 2 * self._entries)
            yield lacking[rows], made

    def once(self, key: object, compute: Callable[[], T], size: Callable[[T], int]) -> T:
        """`compute()`, which is kept too where gradients are."""
        if (self._key, key) in self._memory.entries:
            return cast(T, self._memory.entries[self._key, key])
        value = compute()
        if self.keeps:
            self._memory.keep((self._key, key), value, size(value))
        return value


def _joined(rows: list[tuple[KeptPass, int]]) -> KeptPass:
    def stacked(name: str, part: int) -> torch.Tensor:
        return torch.stack([made.matrices[name][part][place] for made, place in rows])

    first, scales = rows[0][0], torch.stack([made.scales[place] for made, place in rows])
    return KeptPass(
        {n: (stacked(n, 0), stacked(n, 1)) for n in first.matrices}, scales, first.device
    )
