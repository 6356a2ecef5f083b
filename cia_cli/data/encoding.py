"""Decides the job of each column: an input, the property or none."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from cia_cli.base.arrays import Flags
from cia_cli.base.errors import InputError, listed
from cia_cli.core.records import Inputs, Records
from cia_cli.data.encoders.chats import TEMPLATE_COLUMNS
from cia_cli.data.encoders.features import is_identifier, is_measure
from cia_cli.data.encoders.text import FEWEST_WORDS, is_prose
from cia_cli.data.encoders.token_rows import IDS, TOKEN_COLUMNS
from cia_cli.data.identifiers import identifiers
from cia_cli.data.labels import Labels, NamedFlags, label_columns
from cia_cli.data.table import Table, is_array, is_picture
from cia_cli.schema.profile import DataOptions

Encoder = Callable[[Table], Inputs]
_MOST_BESIDE_PROSE, _FEWEST_WORDS_BESIDE_OTHERS = 5, 6
_YES, _NO = ("true", "1", "1.0", "yes", "y"), ("false", "0", "0.0", "-1", "no", "n")
_MOST_NAMED = 8


@dataclass(frozen=True)
class Encoding:
    columns: tuple[str, ...]
    inputs: Encoder
    labels: Labels

    def __call__(self, table: Table) -> Records:
        labels = self.labels(table)
        return replace(Records.unlabelled(self.inputs(table)), labels=labels)

    def notes(self, table: Table, options: DataOptions) -> Iterator[str]:
        if isinstance(self.labels, NamedFlags):
            yield f"The {len(self.labels.names):,} labels are {listed(self.labels.names)}."
        read = (*self.columns, options.answer, *companions(self.columns, options))
        if left := [name for name in _free_columns(table, options) if name not in read]:
            used = f"The inputs are {listed(self.columns)}."
            yield f"{used} Not used: {listed(left)}. --input chooses others."


def companions(columns: Container[str], options: DataOptions) -> tuple[str, ...]:
    """The columns that are read along with those inputs, where a table has them."""
    return TOKEN_COLUMNS if IDS in columns else TEMPLATE_COLUMNS if options.format else ()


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
    measures = [] if recorded else [n for n in free if is_measure(free[n], options.encoding)]
    texts = {name: cells for name, cells in free.items() if name not in measures}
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


def _free_columns(table: Table, options: DataOptions) -> list[str]:
    labels = label_columns(options.label, table.names)
    reserved = {*labels, options.client_column, options.group_column}
    if options.property:
        reserved.add(property_column(options.property, table.names))
    return [name for name in table.names if name not in reserved]


def property_column(wanted: str, columns: Container[str]) -> str:
    """A property is given as `column` or `column=value`."""
    return wanted if wanted in columns else wanted.partition("=")[0].strip()


def property_flags(table: Table, wanted: str) -> Flags:
    """Which records have the property."""
    column = property_column(wanted, table.names)
    value = "" if column == wanted else wanted.partition("=")[2].strip()
    cells = table.texts(column, "--property")
    counts = Counter(cells)
    if len(counts) == 1:
        raise InputError(
            f"The property '{column}' is constant: every record has '{cells[0]}'.",
            "Choose a column in which some records differ from others.",
        )
    if value:
        alike = [each for each in counts if each.casefold() in (value.casefold(), f"{value}.0")]
        chosen = [value] if value in counts else alike
    else:
        two_sided = all(each.casefold() in (*_YES, *_NO) for each in counts)
        chosen = [each for each in counts if two_sided and each.casefold() in _YES]
    if not chosen:
        commonest = ", ".join(each for each, _ in counts.most_common(_MOST_NAMED))
        raise InputError(
            f"No record has '{value}' in the column '{column}'."
            if value
            else f"The column '{column}' is not one of true and false.",
            f"Give --property {column}=VALUE. Its commonest values are: {commonest}.",
        )
    return np.isin(np.array(cells), chosen)
