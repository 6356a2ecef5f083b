"""Columns of numbers, of dates and of categories."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError, listed
from cia_cli.data.encoders.dates import Style, calendar, holds_dates, seconds
from cia_cli.data.encoders.units import quantities, unit_of
from cia_cli.data.guards import MAX_FEATURES, require_memory
from cia_cli.data.table import Table, is_string

_MOST_CATEGORIES = 1000
_NUMBER_LIKE = r"^[-+(\x{2212}]?\p{Sc}?\s*[\d.,'\s\p{Zs}]*\d[.,]?([eE][-+]?\d+)?\s*[%)\p{Sc}]?$"


@dataclass(frozen=True)
class Number:
    """Scaled to mean 0 and variance 1. A gap becomes 0, and a second feature marks it."""

    column: str
    mean: float
    spread: float
    has_gaps: bool
    unit: str | None = None

    @classmethod
    def fit(cls, column: str, values: Floats, unit: str | None = None) -> "Number":
        # Sorted, so that rounding does not depend on the order of the rows.
        known = np.sort(values[~np.isnan(values)])
        if not len(known):
            return cls(column, 0, 1, has_gaps=False)
        return cls(column, known.mean(), known.std() or 1, len(known) < len(values), unit)

    @property
    def width(self) -> int:
        return 1 + self.has_gaps

    def __call__(self, table: Table) -> Iterator[Floats]:
        if self.unit and not _are_numbers(table.column(self.column)):
            return self.scaled(quantities(table, self.column, self.unit))
        return self.scaled(table.numbers(self.column))

    def scaled(self, values: Floats) -> Iterator[Floats]:
        yield np.nan_to_num((values - self.mean) / self.spread)
        if self.has_gaps:
            yield np.isnan(values).astype(float)


@dataclass(frozen=True)
class Date:
    """The moment as a number, and those parts of the calendar in which the records differ."""

    column: str
    encoding: int
    style: Style | None
    moment: Number
    cycles: dict[int, Number]
    """By their place in `calendar`."""

    @classmethod
    def fit(cls, table: Table, column: str, encoding: int) -> "Date":
        moments, style = seconds(table, column, encoding)
        known = enumerate(calendar(moments[~np.isnan(moments)]))
        cycles = {n: Number.fit(column, each) for n, each in known if len(np.unique(each)) > 1}
        return cls(column, encoding, style, Number.fit(column, moments), cycles)

    @property
    def width(self) -> int:
        return self.moment.width + len(self.cycles)

    def __call__(self, table: Table) -> Iterator[Floats]:
        moments, _ = seconds(table, self.column, self.encoding, self.style)
        yield from self.moment.scaled(moments)
        parts = calendar(moments)
        for place, cycle in self.cycles.items():
            yield from cycle.scaled(parts[place])


@dataclass(frozen=True)
class Category:
    """One feature for each value. A gap, or a value that is new, has none."""

    column: str
    values: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.values)

    def __call__(self, table: Table) -> Iterator[Floats]:
        cells, values = table.column(self.column), pa.array(self.values, pa.string())
        # A file in which the column holds only True and False is read as true and false.
        values = pc.utf8_lower(values) if pa.types.is_boolean(cells.type) else values
        places = pc.index_in(cells.cast(pa.string()), values).fill_null(-1).to_numpy()
        return ((places == place).astype(float) for place in range(self.width))


@dataclass(frozen=True)
class Features:
    parts: tuple[Number | Date | Category, ...]

    @classmethod
    def fit(cls, table: Table, columns: Sequence[str], encoding: int) -> "Features":
        """`encoding` is that of `DataOptions`."""
        features = cls(tuple(_part(table, column, encoding) for column in columns))
        if (width := features.width) > MAX_FEATURES:
            raise InputError(
                f"{table.where} gives {width:,} features, and the limit is {MAX_FEATURES:,}.",
                "Choose fewer columns with --input.",
            )
        return features

    @classmethod
    def as_they_are(cls, table: Table, columns: Sequence[str]) -> "Features":
        """For a model that was trained elsewhere, whose coding of gaps and words is unknown."""
        problem = "holds text or gaps, and how your model codes those is not known"
        remedy = "Give your preprocessing with --preprocess, or choose columns with --input."
        for column in columns:
            cells = table.column(column)
            if not _are_numbers(cells) or cells.is_null(nan_is_null=True).to_numpy().any():
                raise table.fault(column, problem, remedy)
        return cls(tuple(Number(column, 0, 1, has_gaps=False) for column in columns))

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def places(self) -> list[slice]:
        """Of each part's features."""
        ends = accumulate(part.width for part in self.parts)
        return [slice(end - part.width, end) for part, end in zip(self.parts, ends, strict=True)]

    def __call__(self, table: Table) -> torch.Tensor:
        widest = sorted(self.parts, key=lambda part: -part.width)
        require_memory(
            4 * len(table) * self.width,
            f"{len(table):,} rows of {self.width:,} features",
            "Use fewer rows, merge rare categories, or choose fewer columns with --input. The "
            f"widest are {listed([f'{part.column} ({part.width:,})' for part in widest], 3)}.",
        )
        features = np.empty((len(table), self.width), dtype=np.float32)
        for place, values in enumerate(each for part in self.parts for each in part(table)):
            features[:, place] = values
        return torch.from_numpy(features)


def is_measure(column: pa.ChunkedArray, encoding: int) -> bool:
    """Dates, or numbers with a unit: text that is neither prose, names nor categories."""
    return encoding > 1 and (holds_dates(column, encoding) or unit_of(column) is not None)


def is_identifier(column: pa.ChunkedArray) -> bool:
    """Text that differs from row to row says nothing about a new record."""
    if not is_string(column.type) or _mostly_numbers(column):
        return False
    return bool(pc.count_distinct(column).as_py() > max(len(column) / 2, 20))


def _part(table: Table, column: str, encoding: int) -> Number | Date | Category:
    cells = table.column(column)
    if encoding > 1 and holds_dates(cells, encoding):
        return Date.fit(table, column, encoding)
    if encoding > 1 and (unit := unit_of(cells)):
        return Number.fit(column, quantities(table, column, unit), unit)
    if not is_string(cells.type) or _are_numbers(cells) or _mostly_numbers(cells):
        return Number.fit(column, table.numbers(column))
    if len(values := pc.unique(cells).drop_null().sort().to_pylist()) > _MOST_CATEGORIES:
        problem = f"has {len(values):,} categories, and the limit is {_MOST_CATEGORIES:,}"
        remedy = "Merge the rare ones, or choose other columns with --input."
        raise table.fault(column, problem, remedy)
    return Category(column, tuple(values))


def _are_numbers(column: pa.ChunkedArray) -> bool:
    try:
        column.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        return False
    return True


def _mostly_numbers(column: pa.ChunkedArray) -> bool:
    """Such a column is numbers with a slip in it. A few codes such as 1, 2 and 3+ are not."""
    values = pc.unique(column).drop_null()
    like_numbers = pc.sum(pc.match_substring_regex(values, _NUMBER_LIKE)).as_py() or 0
    return bool(like_numbers > max(len(values) / 2, 5))
