"""Decides which columns are the inputs, and how they and the labels become tensors."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
import torch

from cia_cli.base.errors import InputError, listed
from cia_cli.base.references import is_reference
from cia_cli.core.records import Inputs, Records
from cia_cli.data.encoders.features import Features, is_identifier, is_measure
from cia_cli.data.encoders.pictures import Pictures, is_picture
from cia_cli.data.encoders.tensors import Arrays, Preprocessed, is_array
from cia_cli.data.encoders.text import FEWEST_WORDS, Text, is_prose, is_string
from cia_cli.data.identifiers import identifiers
from cia_cli.data.labels import Labels, NamedFlags, label_columns
from cia_cli.data.properties import property_column
from cia_cli.data.table import Table
from cia_cli.schema.profile import DataOptions

_MOST_BESIDE_PROSE, _FEWEST_WORDS_BESIDE_OTHERS = 5, 6


@dataclass(frozen=True)
class Encoding:
    columns: tuple[str, ...]
    inputs: Callable[[Table], Inputs]
    labels: Labels

    def __call__(self, table: Table) -> Records:
        labels = self.labels(table)
        return replace(Records.unlabelled(self.inputs(table)), labels=labels)

    def notes(self, table: Table, options: DataOptions) -> Iterator[str]:
        if isinstance(self.labels, NamedFlags):
            yield f"The {len(self.labels.names):,} labels are {listed(self.labels.names)}."
        if left := [name for name in _free_columns(table, options) if name not in self.columns]:
            yield (
                f"The inputs are {listed(list(self.columns))}. Not used: {listed(left)}. "
                "--input chooses others."
            )


def input_columns(
    table: Table, options: DataOptions, *, recorded: bool = False, without: Container[str] = ()
) -> list[str]:
    """The one column of pictures, arrays or prose. Failing that, all that have no other job.

    To a `recorded` model, dates and units are text like any other: its coding of them is unknown.
    """
    if options.inputs:
        return list(dict.fromkeys(options.inputs))
    free = {name: table.column(name) for name in _free_columns(table, options)}
    # The user's own preprocessing picks its columns by name.
    if options.encoding > 1 and not options.preprocess:
        numbering = identifiers(free)
        free = {n: cells for n, cells in free.items() if n not in numbering and n not in without}
    texts = {
        name: column
        for name, column in free.items()
        if recorded or not is_measure(column, options.encoding)
    }
    # A name has a few words too, and a table of measurements may have a column of notes.
    fewest = FEWEST_WORDS if len(free) == 1 else _FEWEST_WORDS_BESIDE_OTHERS
    prose = [name for name, column in texts.items() if is_prose(column, fewest)]
    for kind, chosen in (
        ("pictures", [name for name, column in free.items() if is_picture(column.type)]),
        ("arrays", [name for name, column in free.items() if is_array(column.type)]),
        ("text", prose if len(free) <= _MOST_BESIDE_PROSE + 1 else []),
    ):
        if len(chosen) > 1:
            raise InputError(
                f"{table.where} has several columns of {kind}: {listed(chosen)}.",
                "Choose one with --input.",
            )
        if chosen:
            return chosen
    unused = {*prose, *(name for name, column in texts.items() if is_identifier(column))}
    chosen = [name for name in free if name not in unused]
    if not chosen:
        raise InputError(
            f"{table.where} has no column to learn from.",
            "Add pictures, text or numbers, or name the column with --input.",
        )
    return list(free) if options.preprocess else chosen


def fit_inputs(
    table: Table, columns: list[str], options: DataOptions, own_model: bool
) -> Callable[[Table], Inputs]:
    """For a model that `cia` trains."""
    first = table.column(columns[0])
    if options.preprocess:
        return _preprocessed(table, columns, options.preprocess)
    if len(columns) > 1 or is_measure(first, options.encoding):
        return Features.fit(table, columns, options.encoding)
    if is_picture(first.type):
        return Pictures(columns[0], options.size)
    if is_array(first.type):
        tokens = own_model and pa.types.is_integer(first.type.value_type)
        return Arrays(columns[0], standardise=not (tokens or is_reference(options.source)))
    if is_prose(first, FEWEST_WORDS) or (options.inputs and is_string(first.type)):
        return Text.fit(table, columns[0], options)
    return Features.fit(table, columns, options.encoding)


def unchanged_inputs(
    table: Table, columns: list[str], options: DataOptions
) -> Callable[[Table], Inputs]:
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


def _preprocessed(table: Table, columns: list[str], reference: str) -> Preprocessed:
    first = table.column(columns[0])
    whole = is_picture(first.type) or is_array(first.type) or is_string(first.type)
    return Preprocessed(reference, columns, alone=whole and len(columns) == 1)


def _free_columns(table: Table, options: DataOptions) -> list[str]:
    reserved = {
        *label_columns(options.label, table.names),
        options.client_column,
        options.group_column,
    }
    if options.property:
        reserved.add(property_column(options.property, table.names))
    return [name for name in table.names if name not in reserved]
