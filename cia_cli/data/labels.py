"""Turns the label columns into a class, flags or numbers for each record."""

import re
from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import InputError, listed
from cia_cli.core.task import Task
from cia_cli.data.guards import MAX_CLASSES, require_bytes
from cia_cli.data.readers.delimited import GAPS
from cia_cli.data.table import Table, is_array, is_string
from cia_cli.schema.profile import DataOptions

_REMEDY = "Name the column of classes with --label. For a number, add --task regression."
_SEPARATORS = re.compile(r"""[,;|]|(?<=['"])\s+(?=['"])""")
# As alike as "flu" and "flue" are, or "none" and "nome".
_ALIKE = 0.66
_YES, _NO = {"1", "1.0", "1.", "true", "yes", "y"}, {"0", "0.0", "0.", "false", "no", "n"}
_PRINTED_FLAGS = re.compile(r"[\[(]([01]\.?0?|True|False)([,\s]+([01]\.?0?|True|False))*\s*[\])]")


@dataclass(frozen=True)
class Labels:
    """Classes."""

    column: str
    """As --label has it. Flags and numbers may have several, with commas between."""
    names: tuple[str, ...]
    """One for each of the model's outputs."""

    def __call__(self, table: Table) -> torch.Tensor:
        return torch.tensor(self._places(table, table.texts(self.column, "--label")))

    def _places(self, table: Table, given: Sequence[str]) -> list[int]:
        places = {name: place for place, name in enumerate(self.names)}
        places |= {plain_label(name): place for name, place in places.items()}
        names = list(map(plain_label, given))
        if stranger := next((name for name in names if name not in places), None):
            nearest = sorted(self.names, key=lambda name: _bare(name) != _bare(stranger))
            raise InputError(
                f"{table.where} has the label '{stranger}', which is not among the model's "
                f"classes: {listed([repr(name) for name in nearest])}.",
                "Correct it. For a model of your own, list its classes in order with "
                """--set 'data.classes=["a", "b"]'.""",
            )
        return [places[name] for name in names]


@dataclass(frozen=True)
class NamedFlags(Labels):
    """A cell lists the names of the record's labels."""

    def __call__(self, table: Table) -> torch.Tensor:
        rows = _lists(table, self.column, self.names)
        require_bytes(4 * len(rows) * len(self.names), "The labels")
        flags = torch.zeros(len(rows), len(self.names))
        places = self._places(table, [name for row in rows for name in row])
        flags[[n for n, row in enumerate(rows) for _ in row], places] = 1
        return flags


@dataclass(frozen=True)
class Values(Labels):
    """A number, or a 0 or 1, in each column or each entry of an array."""

    are_flags: bool = False
    scale: tuple[Any, Any] = (0, 1)

    def __call__(self, table: Table) -> torch.Tensor:
        values, _ = _values(table, self.column)
        if values.shape[1] != len(self.names):
            raise InputError(
                f"{table.where} has {values.shape[1]} labels a record, and not {len(self.names)}.",
                "Check --label.",
            )
        if self.are_flags and len(odd := np.setdiff1d(values, (0, 1))):
            raise InputError(
                f"The labels '{self.column}' of {table.where} hold {odd[0]:g}, which is no flag.",
                "Give 0 or 1 for each label, or one column that lists each record's labels.",
            )
        return torch.tensor((values - self.scale[0]) / self.scale[1], dtype=torch.float32)


def label_columns(label: str, names: Container[str]) -> list[str]:
    return [label] if label in names else [name.strip() for name in label.split(",")]


def fit_labels(table: Table, options: DataOptions, task: Task, scaled: bool) -> Labels:
    """`scaled` lets the task have its numbers standardised, for a model that `cia` trains."""
    label, columns = options.label, label_columns(options.label, table.names)
    if task.form.one_class:
        if len(columns) > 1:
            raise InputError(
                "--label names several columns.", "Add --task multi-label or --task regression."
            )
        return Labels(label, classes_of(table, options))
    if task.form.yes_or_no and len(columns) == 1 and not _holds_flags(table, label):
        kept = options.classes if options.encoding > 1 else GAPS
        found = {name for row in _lists(table, label, kept) for name in row}
        _require_names(found, label)
        in_order = sorted(found, key=lambda name: (len(name) if name.isdecimal() else 99, name))
        return NamedFlags(label, tuple(options.classes or in_order))
    values, names = _values(table, label)
    # Sorted, so that rounding does not depend on the order of the rows.
    mean, spread = (each(np.sort(values, axis=0), axis=0) for each in (np.mean, np.std))
    if task.form.continuous and not (ranges := np.ptp(values, axis=0)).all():
        raise InputError(
            f"The label '{names[ranges.argmin()]}' is the same for every record.", "Check --label."
        )
    scale = (mean, spread) if scaled and task.standardised else (0, 1)
    return Values(label, names, task.form.yes_or_no, scale)


def require_learnable(labels: Labels, task: Task) -> None:
    fewest, count = 1 + task.form.exclusive, len(labels.names)
    if not fewest <= count <= MAX_CLASSES:
        raise InputError(
            f"The label column '{labels.column}' has {count:,} distinct value(s), "
            f"and a model needs {fewest} to {MAX_CLASSES:,}.",
            _REMEDY,
        )


def require_classes(classes: Sequence[str], label: str) -> None:
    """For labels that are taken for classes only because no task was named."""
    if fractions := _fractions(classes):
        raise InputError(
            f"The label column '{label}' has fractions, such as {fractions[0]}.",
            "Add --task regression. If they do name classes, add --task classification.",
        )


def _fractions(names: Collection[str]) -> list[str]:
    """None if most names are words. A stray one, such as <0.1, leaves the others numbers."""
    values = {}
    for name in names:
        with suppress(ValueError):
            values[name] = float(name)
    fractions = [name for name, value in values.items() if value % 1 > 0]
    return fractions if 2 * len(values) > len(names) else []


def _require_names(found: set[str], label: str) -> None:
    if fractions := _fractions(sorted(found)):
        raise InputError(
            f"The labels '{label}' have fractions, such as {fractions[0]}.",
            "Give each record's labels by name, or use --task regression.",
        )
    # "a b" beside "a" and "b" is two labels. "heart failure" alone is one.
    joined = [name for name in sorted(found) if " " in name and set(name.split()) <= found]
    if 2 * len(joined) > len(found):
        raise InputError(
            f"The labels '{label}' seem to be set apart by spaces, as in '{joined[0]}'.",
            "Put a comma, a semicolon or a bar between them.",
        )


def classes_of(table: Table, options: DataOptions) -> tuple[str, ...]:
    """In sorted order, as scikit-learn and torchvision number them."""
    column = table.filled(options.label, "--label")
    if options.classes:
        return tuple(options.classes)
    if options.encoding > 1:
        remedy = """If it names a class, list them all with --set 'data.classes=["a", "b"]'."""
        _require_no_gap_marker(table, options.label, remedy)
    try:
        classes = pc.unique(column).sort()
    except pa.ArrowException as error:
        raise InputError(
            f"The label column '{options.label}' holds {column.type}, not classes.",
            f"{_REMEDY} For lists, add --task multi-label.",
        ) from error
    return tuple(map(str, classes.to_pylist()))


def require_one_spelling(first: Table, second: Table, options: DataOptions) -> None:
    """Or the label alone would tell the two apart. Some files end each line with a full stop."""
    label = options.label
    if options.encoding == 1 or not all(label in each.names for each in (first, second)):
        return
    if not all(is_string(each.column(label).type) for each in (first, second)):
        return
    ours, theirs = (set(t.column(label).unique().drop_null().to_pylist()) for t in (first, second))
    spellings = {_bare(name): name for name in sorted(ours - theirs)}
    for name in sorted(theirs - ours):
        if (other := spellings.get(_bare(name))) and max(len(ours), len(theirs)) <= MAX_CLASSES:
            raise InputError(
                f"{second.where} has the label '{name}' where {first.where} has '{other}'.",
                "Spell each label in one way in both.",
            )


def require_no_misspelling(
    where: str, labels: NDArray[np.str_], classes: Sequence[str], answers: Ints
) -> None:
    """A label that the model lacks is a class of its own, unless it only spells one differently.

    `answers` has the place among the `classes` of what the model says of each record.
    """
    for label in sorted(set(labels.tolist()) - set(classes)):
        usual = classes[int(np.bincount(answers[labels == label]).argmax())]
        # Codes such as stage 1 and stage 11 are spelt alike, and so are their records.
        is_code = re.findall(r"\d+", label) != re.findall(r"\d+", usual)
        near = SequenceMatcher(None, _bare(label), _bare(usual)).ratio() >= _ALIKE and not is_code
        if meant := [c for c in classes if _bare(c) == _bare(label)] or [usual] * near:
            raise InputError(
                f"{where} has the label '{label}', and the model has the class '{meant[0]}'.",
                "Spell it in one way. If it is a class of its own, give it a name less alike.",
            )


def _require_no_gap_marker(table: Table, column: str, remedy: str = "") -> None:
    if not is_string((cells := table.column(column, "--label")).type):
        return
    row = pc.index(pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(GAPS)), True).as_py()
    if row >= 0:
        problem = f"has a gap, '{cells[row]}', in row {row} (counting from 0)"
        raise table.fault(column, problem, f"Fill the gaps or drop those rows. {remedy}".strip())


def _bare(label: str) -> str:
    """Single letters differ by their case in earnest."""
    label = label.strip(". ")
    return label.casefold() if len(label) > 1 else label


def plain_label(label: str) -> str:
    """One file's 1 is another's 1.0."""
    return label[:-2] if label.endswith(".0") and label[:-2].lstrip("-").isdigit() else label


def _holds_flags(table: Table, column: str) -> bool:
    """Lists of equal length that hold only 0 and 1 are flags, and not the names 0 and 1."""
    cells = table.column(column, "--label").drop_null()
    if isinstance(cells.type, pa.FixedShapeTensorType):
        return True
    rows = list(map(_entries, (cells if is_array(cells.type) else cells.unique()).to_pylist()))
    return len(set(map(len, rows))) == 1 and {each for row in rows for each in row} <= _YES | _NO


def _entries(cell: object) -> list[str]:
    """Of a list, of one that was printed into a CSV file, or else the cell itself."""
    if isinstance(cell, str) and _PRINTED_FLAGS.fullmatch(cell):
        cell = cell[1:-1].replace(",", " ").split()
    return [str(each).casefold() for each in (cell if isinstance(cell, list) else [cell])]


def _lists(table: Table, column: str, kept: Container[str]) -> list[list[str]]:
    """A gap has no label, unless its marker is `kept`. Brackets and quotes are a printed list's."""
    gaps = (None, "set()", *(marker for marker in GAPS if marker not in kept))
    cells = (() if cell in gaps else cell for cell in table.column(column, "--label").to_pylist())
    rows = (c if isinstance(c, list | tuple) else _SEPARATORS.split(str(c)) for c in cells)
    bare = ([str(each).strip(" []{}()'\"") for each in row] for row in rows)
    return [[plain_label(name) for name in row if name] for row in bare]


def _values(table: Table, label: str) -> tuple[Floats, tuple[str, ...]]:
    parts, names = [], []
    for column in label_columns(label, table.names):
        cells = table.filled(column, "--label")
        if is_string(cells.type) and _holds_flags(table, column):
            part = np.isin(list(map(_entries, cells.to_pylist())), list(_YES)).astype(np.float64)
        else:
            _require_no_gap_marker(table, column)
            part = table.matrix(column, "Write each record's label as a plain number.")
        parts.append(part)
        names += [f"{column} {n}" for n in range(part.shape[1])] if part.shape[1] > 1 else [column]
    return np.concatenate(parts, axis=1), tuple(names)
