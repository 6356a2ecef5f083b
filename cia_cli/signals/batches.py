"""Takes records through a network in batches that follow from the memory budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from cia_cli.base.arrays import Ints
from cia_cli.base.batching import Batcher, OutOfMemoryError, Peak, is_out_of_memory
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import MASK, Records, lengths_of
from cia_cli.models.pretrained import TRIMS, WIDTH_STEP
from cia_cli.tasks.catalogue import task_of

T = TypeVar("T")

# A processor gains nothing by a larger batch.
MOST_ON_CPU = 2**29
_REMEDY = (
    "Raise runtime.memory_gb or free some memory, shorten the records with data.max_tokens or "
    "data.size, or use a larger device."
)


def record_batcher(size: int) -> Batcher:
    return Batcher(size, "record", _REMEDY)


def widths_of(network: nn.Module, records: Records) -> Ints:
    """How many positions each text takes in the `network`. Any other record counts as one."""
    mask = records.fields.get(MASK)
    if mask is None or mask.ndim != 2 or TRIMS not in vars(network):
        return np.ones(len(records), dtype=np.int64)
    return (-(-lengths_of(mask).clamp_min(1) // WIDTH_STEP) * WIDTH_STEP).numpy()


def at_full_length(network: nn.Module, records: Records) -> Records:
    """The first few, with any padding taken for text, so that no record costs more than they do."""
    some = records[:3]
    if TRIMS not in vars(network) or (mask := some.fields.get(MASK)) is None:
        return some
    if task_of(network).form.encodes_prompt:
        # Neither its prompt nor its answer may take the whole row.
        return records[np.argsort(-widths_of(network, records), kind="stable")[:3]]
    labels = some.labels
    if labels.shape == mask.shape:
        labels = labels.where(mask != 0, labels.amax(dim=1, keepdim=True))
    return replace(some, labels=labels, fields={**some.fields, MASK: torch.ones_like(mask)})


@dataclass
class Footprint:
    """The memory that one kind of work takes, in bytes."""

    each: float
    """For each position of each record."""
    most: float = np.inf
    """The positions of the largest batch that may be tried, once one has failed."""

    @classmethod
    def measured(
        cls,
        work: Callable[[Records], object],
        network: nn.Module,
        records: Records,
        runtime: Runtime,
        shared: float = np.inf,
    ) -> "Footprint":
        """By that `work` on the longest record, and on three if they fit.

        What all records share, such as rounded weights, is at most `shared` bytes.
        """
        widths, room = widths_of(network, records), runtime.room_to_go_on
        longest = np.resize(np.argsort(-widths, kind="stable"), 3)

        def peak(count: int) -> int:
            with runtime.seeded(0), Peak(room) as counted:
                work(records[longest[:count]].to(runtime.device))
            return int(counted.bytes)

        try:
            one = peak(1)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            cause = f"One record needs more than the {room / 1e9:.2f} GB of memory that are left."
            raise OutOfMemoryError(cause, _REMEDY) from None
        are_small = 6 * one < room and (runtime.accelerated or 2 * (one - shared) < MOST_ON_CPU)
        each = max((peak(3) - one) / 2, one / 100) if are_small else one
        return cls(max(each, 1) / widths.max())

    def batches(
        self, widths: Ints, runtime: Runtime, work: Callable[[Ints], T], sharing: int = 1
    ) -> Iterator[tuple[Ints, T]]:
        """Places among those `widths`, with what the `work` makes of them.

        A batch has texts of one width, so that none is padded for the sake of another.
        So many places as are `sharing` a record count as one towards the largest batch.
        """
        for width in np.unique(widths)[::-1]:
            places, each = np.flatnonzero(widths == width), int(self.each * width) + 1
            most = min(sharing * runtime.largest_batch, self.most / width)
            most = most if runtime.accelerated else min(most, MOST_ON_CPU / each)
            batcher = record_batcher(runtime.fitting(each, max(int(most), 1)))

            def compute(part: slice, places: Ints = places) -> tuple[Ints, T]:
                return places[part], work(places[part])

            yield from batcher.each("scoring", len(places), compute)
            self.most = min([self.most, *(size * width for size in batcher.limits.values())])


def in_order(parts: list[tuple[Ints, torch.Tensor]]) -> torch.Tensor:
    """Joins the values of those batches, in the order of the records."""
    joined = torch.cat([values for _, values in parts])
    return joined[np.concatenate([places for places, _ in parts]).argsort()]
