"""Measures whether rows that share a column's value resemble each other, as one person's do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import special

from cia_cli.base.arrays import Flags, Floats, Ints

_MOST_FEATURES, _MOST_PAIRS, _FEWEST_PAIRS = 32, 1000, 10
# A table may have hundreds of columns, and none of them should stand out by chance.
_LEVEL = 1e-4


@dataclass(frozen=True)
class Likeness:
    """Some features of each row. Nothing here depends on the order of the rows."""

    ranks: NDArray[np.int32]
    """Rows x features."""
    columns: list[str]
    """The column that each feature is from."""
    is_text: Flags
    order: Ints
    """The rows, shuffled by a hash of their features."""

    @classmethod
    def of(cls, columns: Mapping[str, pa.Array], rows: int) -> "Likeness":
        features = [(name, each) for name, cells in columns.items() for each in _features(cells)]
        features = features[:: len(features) // _MOST_FEATURES + 1]
        ranks = np.zeros((rows, len(features)), dtype=np.int32)
        hashes = np.zeros(rows, dtype=np.uint64)
        for place, (_, cells) in enumerate(features):
            ranks[:, place] = pc.rank(cells, tiebreaker="dense").to_numpy()
            hashes = (hashes + ranks[:, place].astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
        is_text = np.array([cells.type == pa.large_string() for _, cells in features], dtype=bool)
        return cls(ranks, [name for name, _ in features], is_text, np.argsort(hashes))

    def gain(self, column: str, values: Ints, groups: Ints) -> float:
        """How much nearer two rows with one value are than two rows with neighbouring values.

        It is 1 if the first are equal and the second are strangers, as with an identifier. It is 0
        for a measurement, whose neighbouring values are just as near, and for what may be chance.
        `values` number the column's values in order, with -1 for a gap. Rows in one of the
        `groups` are known to be alike, so they count once.
        """
        first, second, neighbour = self._pairs(values, groups)
        sample = self.order[:_MOST_PAIRS]
        usual = self._distances(sample, np.roll(sample, len(sample) // 2)).mean(axis=0)
        used = (usual > 0) & np.array([name != column for name in self.columns], dtype=bool)
        if len(first) < _FEWEST_PAIRS or not used.any():
            return 0
        nearer = self._distances(first, neighbour) - self._distances(first, second)
        gains = (nearer[:, used] / usual[used]).mean(axis=1)
        error = gains.std(ddof=1) / np.sqrt(len(gains))
        is_sure = gains.mean() > error * special.stdtrit(len(gains) - 1, 1 - _LEVEL)
        return float(gains.mean()) if is_sure else 0

    def _pairs(self, values: Ints, groups: Ints) -> tuple[Ints, Ints, Ints]:
        """For each value that repeats: two of its rows, and a row of the next value."""
        rows = self.order[values[self.order] >= 0]
        both = values[rows] * (groups.max() + 1) + groups[rows]
        rows = rows[np.sort(np.unique(both, return_index=True)[1])]
        rows = rows[np.argsort(values[rows], kind="stable")]
        _, starts, counts = np.unique(values[rows], return_index=True, return_counts=True)
        places = np.flatnonzero(counts[:-1] > 1)
        places = places[:: len(places) // _MOST_PAIRS + 1]
        first, neighbour = rows[starts[places]], rows[starts[places + 1]]
        second = rows[starts[places] + counts[places] - 1]
        # A few rows that were entered twice would make every column look like an identifier.
        mostly_repeat = 2 * (counts > 1).sum() > len(counts)
        kept = mostly_repeat | self._distances(first, second).any(axis=1)
        return first[kept], second[kept], neighbour[kept]

    def _distances(self, rows: Ints, others: Ints) -> Floats:
        apart = np.abs(self.ranks[rows] - self.ranks[others]).astype(float)
        return np.asarray(np.where(self.is_text, apart > 0, apart))


def _features(cells: pa.Array) -> Iterator[pa.Array]:
    """A column of numbers or categories is one, and a column of arrays has several."""
    kind = cells.type
    if isinstance(kind, pa.FixedShapeTensorType):
        cells = cells.storage
    if hasattr(cells.type, "value_type"):
        if not cells.null_count and pc.count_distinct(pc.list_value_length(cells)).as_py() == 1:
            width = len(cells[0])
            for place in range(0, width, width // _MOST_FEATURES + 1):
                yield from _features(pc.list_element(cells, place))
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        yield cells.cast(pa.float64(), safe=False)
    elif kind in (pa.string(), pa.large_string()) and 2 * len(cells.unique()) <= len(cells):
        yield cells.cast(pa.large_string())
