"""A fair sample of the records that trained, which takes no random number."""

import heapq
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cia_cli.recording.trainer.batches import Record, key_of

MOST_BYTES = 10**9
"""For the records of one side. It holds about 1,600 pictures of 224 x 224."""


@dataclass
class Row:
    record: Record
    step: int = 0
    """The step of the optimiser that first learnt from it, counting from 1."""
    place: int | None = None
    """Its row in the data set, where that is known."""
    columns: dict[str, Any] = field(default_factory=dict)
    """What else the data set says of it."""

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.record.values())


class Sample:
    """Keeps the records with the lowest hashes, whatever the order and the number of epochs."""

    def __init__(self, most: int, most_bytes: int = MOST_BYTES) -> None:
        self.rows: dict[int, Row] = {}
        self.limit = 2**64
        """Every record that was added, and has a hash below this, is among the `rows`."""
        self._most, self._room = most, most_bytes
        self._highest: list[int] = []
        self._left_out = array("Q")

    def add(self, row: Row) -> None:
        if (key := key_of(row.record)) >= self.limit:
            self._left_out.append(key)
        elif key not in self.rows:
            self.rows[key], self._room = row, self._room - row.size
            heapq.heappush(self._highest, -key)
            while self.rows and (len(self.rows) > self._most or self._room < 0):
                self.limit = -heapq.heappop(self._highest)
                self._room += self.rows.pop(self.limit).size
                self._left_out.append(self.limit)

    @property
    def keys(self) -> Any:
        """The hashes of all that was added, in the sample or not, in rising order."""
        return np.union1d(np.array([*self.rows], np.uint64), np.array(self._left_out, np.uint64))

    @staticmethod
    def joined(samples: Sequence["Sample"], most: int) -> "Sample":
        """As if one process had seen what each of several did."""
        whole = Sample(most)
        whole.limit = min(each.limit for each in samples)
        for row in sorted((r for each in samples for r in each.rows.values()), key=_step):
            whole.add(row)
        for each in samples:
            whole._left_out += each._left_out
        return whole


def _step(row: Row) -> int:
    return row.step
