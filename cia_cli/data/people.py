"""Finds the column that says whose each row is, so that a person's rows stay together.

A change to what is found changes the split of stored runs, and so needs a new `data.encoding`.
"""

import re
import unicodedata
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError
from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoding import property_column
from cia_cli.data.identifiers import MOST_KINDS, Sign, sign_of
from cia_cli.data.labels import label_columns
from cia_cli.data.likeness import Likeness
from cia_cli.data.readers.delimited import GAPS
from cia_cli.data.table import Table, is_picture, is_string, joined
from cia_cli.schema.profile import DataOptions

_NOBODY = {*(gap.casefold() for gap in GAPS), "none", "unknown", "missing", "-", "-1"}
_WHOLE = re.compile(r"0*(-?\d+)(?:\.0+)?")
# Gains in likeness. A category that settles a few other columns, as a town does, stays below both.
_ALIKE, _PERHAPS_ALIKE = 0.4, 0.25
_FEWEST_WITH_PROPERTY = 10


@dataclass(frozen=True, eq=False)
class _Identifier:
    """A column that may name people, over the rows of all parts."""

    name: str
    sign: Sign
    spellings: list[str]
    values: Ints
    """Each row's place among the `spellings`, or -1 for a gap."""
    is_text: bool
    can_group: bool
    """Whether it is sure enough to make the groups without being asked to."""

    @classmethod
    def read(cls, parts: Sequence[Table], name: str, sign: Sign) -> "_Identifier":
        columns = [_cells(part, name).dictionary_encode() for part in parts]
        spelt = [list(map(_spelling, each.dictionary.to_pylist())) for each in columns]
        spellings = sorted(set().union(*spelt) - _NOBODY, key=_numbers_first)
        places = {spelling: place for place, spelling in enumerate(spellings)}
        values = [
            np.array([*(places.get(each, -1) for each in own), -1])[cells.indices.fill_null(-1)]
            for own, cells in zip(spelt, columns, strict=True)
        ]
        is_text = any(is_string(each.dictionary.type) for each in columns)
        everywhere = all((each >= 0).any() for each in values)
        return cls(name, sign, spellings, np.concatenate(values), is_text, everywhere)

    @property
    def groups(self) -> Ints:
        """A row with a gap is a group of its own."""
        gaps = self.values < 0
        return np.where(gaps, len(self.spellings) + np.cumsum(gaps), self.values)

    def is_kept_by(self, groups: Ints) -> bool:
        """Whether the rows of each of its values lie in one of the `groups`."""
        known, last = self.values >= 0, np.empty(len(self.spellings), dtype=np.int64)
        last[self.values[known]] = groups[known]
        return bool((last[self.values[known]] == groups[known]).all())


@dataclass(frozen=True)
class People:
    """The columns that repeat as an identifier does, and the one that makes the groups."""

    chosen: _Identifier | None
    found: list[_Identifier]
    options: DataOptions

    @classmethod
    def find(
        cls, parts: Sequence[Table], options: DataOptions, reserved: Container[str] = ()
    ) -> "People":
        """`parts` are such as the members and the non-members. A `reserved` column names nobody."""
        chosen, rows = None, sum(map(len, parts))
        if given := options.group_column:
            for part in parts:
                if pa.types.is_nested(part.column(given, "--group-column").type):
                    remedy = "Give --group-column a column of names or numbers."
                    raise part.fault(given, "holds several values in a row", remedy)
            chosen = _Identifier.read(parts, given, Sign.PERSON)
        jobs = {*label_columns(options.label, parts[0].names), given}
        names = dict.fromkeys(n for part in parts for n in part.arrow.column_names if n not in jobs)
        candidates = [_candidate(parts, name, options) for name in names if name not in reserved]
        found = [each for each in candidates if each and each.sign != Sign.NONE]
        chosen = chosen or _coarsest(found)
        if unnamed := [each for each in candidates if each and each.sign == Sign.NONE]:
            likeness = Likeness.of(_in_all(parts, list(names)), rows)
            found += _alike(unnamed, likeness, chosen.groups if chosen else np.arange(rows))
        return cls(chosen if given else _coarsest(found), found, options)

    @property
    def no_inputs(self) -> list[str]:
        """Columns not to learn from. Numbers that only make rows alike may be measurements."""
        if not self._groups_by_default:
            return []
        named = [each.name for each in self.found if each.can_group and each.sign == Sign.PERSON]
        return [*named, self.chosen.name] if self.chosen and self.chosen.is_text else named

    def grouped(self, dataset: Dataset, draw: Callable[[Dataset], Truth]) -> Dataset:
        """The data set with its groups. `draw` splits it, to show whether they are enough."""
        by_rows = replace(dataset, repeating=tuple(each.name for each in self.found))
        if not (chosen := self.chosen):
            return by_rows
        groups = _names(chosen, dataset) if dataset.groups is None else dataset.groups
        numbered = np.unique(groups, return_inverse=True)[1]
        columns = dict.fromkeys([chosen, *self.found])
        apart = tuple(each.name for each in columns if not each.is_kept_by(numbered))
        by_groups = replace(dataset, groups=groups, group_column=chosen.name, repeating=apart)
        if self.options.group_column:
            return by_groups
        with suppress(InputError):
            if self._groups_by_default and _is_usable(by_groups, draw(by_groups)):
                note = (
                    f"The column '{chosen.name}' repeats as a person's identifier does, so rows "
                    f"with one value are kept together, in {len(np.unique(groups)):,} groups. "
                    "--group-column names another column, and --group-column '' takes none."
                )
                return replace(by_groups, notes=(*dataset.notes, note))
        return by_rows

    @property
    def _groups_by_default(self) -> bool:
        return self.options.group_column is None and self.options.encoding > 2


def groups_as_spelt(tables: Sequence[Table], options: DataOptions) -> NDArray[np.str_] | None:
    """The groups of a run that was stored before P1 and p1 were one person. Otherwise None."""
    if options.encoding > 2 or not (column := options.group_column):
        return None
    return np.array([name for table in tables for name in table.texts(column, "--group-column")])


def _candidate(parts: Sequence[Table], name: str, options: DataOptions) -> _Identifier | None:
    """The column, if its name or its values allow that it is an identifier, and it repeats."""
    having = [part.column(name) for part in parts if name in part.arrow.column_names]
    sign, is_client = sign_of(name, having), name == options.client_column
    # A client is a site, unless the column's name says that each person is one.
    if sign is None or (is_client and sign != Sign.PERSON):
        return None
    column = _Identifier.read(parts, name, sign)
    counts = np.bincount(column.values[column.values >= 0])
    # Two values are a flag, such as whether the row is a patient's.
    if len(counts) <= 2 or counts.max() == 1:
        return None
    many = len(counts) > MOST_KINDS
    few_rows_each = counts.mean() <= len(counts)
    if sign == Sign.NONE and 10 * counts.max() > counts.sum():
        return None
    if sign != Sign.PERSON and not (many and (few_rows_each or sign == Sign.NAME)):
        return None
    is_property = name == property_column(options.property or "", parts[0].names)
    is_sure = column.can_group and many and (few_rows_each or sign == Sign.PERSON)
    return replace(column, can_group=is_sure and not (is_property or is_client))


def _alike(columns: list[_Identifier], likeness: Likeness, groups: Ints) -> list[_Identifier]:
    """Those whose rows are alike for no known reason. A person's income is no further person."""
    gains = {each: likeness.gain(each.name, each.values, groups) for each in columns}
    if not (left := [each for each in columns if gains[each] >= _PERHAPS_ALIKE]):
        return []
    best = max(left, key=lambda each: gains[each])
    others = _alike([each for each in left if each is not best], likeness, best.groups)
    return [replace(best, can_group=best.can_group and gains[best] >= _ALIKE), *others]


def _coarsest(found: list[_Identifier]) -> _Identifier | None:
    """The surest identifier, or a wider one that it lies within, as visits do within patients."""
    usable = sorted((each for each in found if each.can_group), key=lambda e: len(e.spellings))
    if not (surest := min(usable, key=lambda each: each.sign, default=None)):
        return None
    wider = (each for each in usable if len(each.spellings) < len(surest.spellings))
    return next((each for each in wider if surest.is_kept_by(each.groups)), surest)


def _is_usable(dataset: Dataset, truth: Truth) -> bool:
    """Whether a split by groups leaves enough of them for each job."""
    assert dataset.groups is not None
    members = np.flatnonzero(truth.member)
    pools = [truth.rows(role, member=m) for role in ("evaluate", "fit") for m in (True, False)]
    if min(len(set(dataset.groups[rows])) for rows in (*pools, truth.rows("calibrate"))) < 2:
        return False
    if dataset.has_property is not None:
        holders = dataset.groups[members[dataset.has_property[members]]]
        if len(set(holders)) < _FEWEST_WITH_PROPERTY:
            return False
    # A model that tells who someone is cannot be tried on other people.
    labels = dataset.label_groups
    return bool(np.isin(labels[truth.rows("calibrate")], labels[members]).mean() > 0.5)


def _names(column: _Identifier, dataset: Dataset) -> NDArray[np.str_]:
    """Each row's group. Gaps are numbered in content order, so the rows' order does not matter."""
    gaps, values = np.flatnonzero(column.values < 0), column.values.copy()
    if len(gaps):
        values[dataset.in_content_order(gaps)] = len(column.spellings) + np.arange(len(gaps))
    # No spelling has capitals, so these names are nobody's.
    return np.array([*column.spellings, *(f"ROW {n}" for n in range(len(gaps)))])[values]


def _in_all(parts: Sequence[Table], names: list[str]) -> dict[str, pa.Array]:
    """Those columns that every part has, in types that go together."""
    columns = {}
    for name in names:
        with suppress(InputError):
            whole = joined([part.select([name]) for part in parts]).arrow
            # Pictures tell nothing here, and to combine them would bring them into memory.
            if not is_picture(whole[name].type):
                columns[name] = whole[name].combine_chunks()
    return columns


def _cells(part: Table, name: str) -> pa.Array:
    if name not in part.arrow.column_names:
        return pa.nulls(len(part), pa.int64())
    cells = part.column(name).combine_chunks()
    return cells.storage if isinstance(cells, pa.ExtensionArray) else cells


def _spelling(value: object) -> str:
    """One spelling for P1 and p1, and for 7, 007 and 7.0."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _numbers_first(spelling: str) -> tuple[float, str]:
    return float(spelling) if _WHOLE.fullmatch(spelling) else np.inf, spelling
