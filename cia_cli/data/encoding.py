"""Decides which columns are the inputs, and how they and the labels become tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.references import is_reference
from cia_cli.core.records import Records
from cia_cli.data.encoders.features import Features, is_identifier
from cia_cli.data.encoders.pictures import Pictures, is_picture
from cia_cli.data.encoders.tensors import Arrays, Preprocessed, is_array
from cia_cli.data.encoders.text import FEWEST_WORDS, Text, is_prose, is_string
from cia_cli.data.limits import MAX_CLASSES
from cia_cli.data.properties import property_column
from cia_cli.data.table import Table
from cia_cli.schema.profile import DataOptions

_LABEL_REMEDY = "Name the column of classes with --label."
_MOST_NAMED = 8
_MOST_BESIDE_PROSE, _FEWEST_WORDS_BESIDE_OTHERS = 5, 6


@dataclass(frozen=True)
class Encoding:
    columns: tuple[str, ...]
    inputs: Callable[[Table], torch.Tensor]
    label: str
    classes: tuple[str, ...]

    def __call__(self, table: Table) -> Records:
        labels = self.labels(table)
        return Records(self.inputs(table), labels)

    def labels(self, table: Table) -> torch.Tensor:
        places = {name: place for place, name in enumerate(self.classes)}
        names = [_plain(name) for name in table.texts(self.label, "--label")]
        places |= {_plain(name): place for name, place in places.items()}
        if stranger := next((name for name in names if name not in places), None):
            raise InputError(
                f"{table.where} has the label '{stranger}', which is not among the model's "
                f"classes: {_listed(list(self.classes))}.",
                "Correct it. For a model of your own, list its classes in order with "
                """--set 'data.classes=["a", "b"]'.""",
            )
        return torch.tensor([places[name] for name in names])

    def notes(self, table: Table, options: DataOptions) -> Iterator[str]:
        if left := [name for name in _free_columns(table, options) if name not in self.columns]:
            yield (
                f"The inputs are {_listed(list(self.columns))}. Not used: {_listed(left)}. "
                "--input chooses others."
            )


def input_columns(table: Table, options: DataOptions) -> list[str]:
    """The one column of pictures, arrays or prose. Failing that, all that have no other job."""
    if options.inputs:
        return list(dict.fromkeys(options.inputs))
    free = {name: table.column(name) for name in _free_columns(table, options)}
    # A name or a date has a few words too, and a table of measurements may have a column of notes.
    fewest = FEWEST_WORDS if len(free) == 1 else _FEWEST_WORDS_BESIDE_OTHERS
    prose = [name for name, column in free.items() if is_prose(column, fewest)]
    for kind, chosen in (
        ("pictures", [name for name, column in free.items() if is_picture(column.type)]),
        ("arrays", [name for name, column in free.items() if is_array(column.type)]),
        ("text", prose if len(free) <= _MOST_BESIDE_PROSE + 1 else []),
    ):
        if len(chosen) > 1:
            raise InputError(
                f"{table.where} has several columns of {kind}: {_listed(chosen)}.",
                "Choose one with --input.",
            )
        if chosen:
            return chosen
    chosen = [name for name, column in free.items() if not (name in prose or is_identifier(column))]
    if not chosen:
        raise InputError(
            f"{table.where} has no column to learn from.",
            "Add pictures, text or numbers, or name the column with --input.",
        )
    return list(free) if options.preprocess else chosen


def fit_inputs(
    table: Table, columns: list[str], options: DataOptions, own_model: bool
) -> Callable[[Table], torch.Tensor]:
    """For a model that `cia` trains."""
    first = table.column(columns[0])
    if options.preprocess:
        return _preprocessed(table, columns, options.preprocess)
    if len(columns) > 1:
        return Features.fit(table, columns)
    if is_picture(first.type):
        return Pictures(columns[0], options.size)
    if is_array(first.type):
        tokens = own_model and pa.types.is_integer(first.type.value_type)
        return Arrays(columns[0], standardise=not (tokens or is_reference(options.source)))
    if is_prose(first, FEWEST_WORDS) or (options.inputs and is_string(first.type)):
        return Text.fit(table, columns[0], options)
    return Features.fit(table, columns)


def unchanged_inputs(
    table: Table, columns: list[str], options: DataOptions
) -> Callable[[Table], torch.Tensor]:
    """For a model that was trained elsewhere: numbers as they are, and pixels from 0 to 1."""
    first = table.column(columns[0])
    if options.preprocess:
        return _preprocessed(table, columns, options.preprocess)
    if len(columns) > 1 or not (is_picture(first.type) or is_array(first.type)):
        return Features.as_they_are(table, columns)
    read = Arrays(columns[0], False) if is_array(first.type) else Pictures(columns[0], options.size)

    def inputs(table: Table) -> torch.Tensor:
        values = read(table)
        return values / 255 if values.dtype == torch.uint8 else values

    return inputs


def classes_of(table: Table, options: DataOptions) -> tuple[str, ...]:
    """In sorted order, as scikit-learn and torchvision number them."""
    column = table.filled(options.label, "--label")
    if options.classes:
        return tuple(options.classes)
    try:
        classes = pc.unique(column).sort()
    except pa.ArrowException as error:
        raise InputError(
            f"The label column '{options.label}' holds {column.type}, not classes.", _LABEL_REMEDY
        ) from error
    return tuple(map(str, classes.to_pylist()))


def require_classes(classes: tuple[str, ...], label: str) -> None:
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"The label column '{label}' has {len(classes):,} distinct value(s), "
            f"and a classifier needs 2 to {MAX_CLASSES:,}.",
            _LABEL_REMEDY,
        )


def _preprocessed(table: Table, columns: list[str], reference: str) -> Preprocessed:
    first = table.column(columns[0])
    whole = is_picture(first.type) or is_array(first.type) or is_string(first.type)
    return Preprocessed(reference, columns, alone=whole and len(columns) == 1)


def _free_columns(table: Table, options: DataOptions) -> list[str]:
    reserved = {options.label, options.client_column, options.group_column}
    if options.property:
        reserved.add(property_column(options.property, table.names))
    return [name for name in table.names if name not in reserved]


def _plain(label: str) -> str:
    """One file's 1 is another's 1.0."""
    return label[:-2] if label.endswith(".0") and label[:-2].lstrip("-").isdigit() else label


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
