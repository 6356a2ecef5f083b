"""Records with each possible value in one column, among which the true one is sought."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import InputError, unknown_name
from cia_cli.core.records import Records
from cia_cli.data.dataset import Dataset
from cia_cli.data.labels import Values
from cia_cli.data.table import Table, joined

_MOST_NUMBERS, _RANGES, _MOST_VALUES = 20, 10, 100


@dataclass(frozen=True)
class Variants:
    column: str
    names: tuple[str, ...]
    """Of the values. Which ones occur is taken to be public."""
    true: Ints
    """The place of each row's own value. It is the truth, and no attack gets it."""
    records: Callable[[Ints, int], Records]
    """Those rows of the data set, all with the value at that place."""
    in_ranges: bool = False

    @classmethod
    def of(cls, dataset: Dataset, column: str) -> "Variants":
        """Of an input column of a table, or of a label."""
        labels = label_names(dataset)
        inputs = dataset.encoding.columns if dataset.tables else ()
        if column in labels:
            found = _of_label(dataset, labels.index(column), column)
        elif column in inputs:
            found = _of_input(dataset, column)
        else:
            raise InputError(
                f"'{column}' is neither a label nor one of several columns that the model took in.",
                unknown_name("column", column, [*inputs, *labels]).remedy
                if inputs or labels
                else "Attribute inference is for tables, and for labels.",
            )
        if not 1 < len(found.names) <= _MOST_VALUES:
            raise InputError(
                f"The column '{column}' has {len(found.names):,} value(s), and each is tried.",
                f"Choose one with 2 to {_MOST_VALUES}, or one of numbers.",
            )
        return found

    def every(self, rows: Ints) -> Records:
        """All the `rows` with the first value, then all with the second, and so on."""
        first, *rest = (self.records(rows, place) for place in range(len(self.names)))
        return sum(rest, first)


def label_names(dataset: Dataset) -> tuple[str, ...]:
    """The columns of labels whose values can be tried."""
    if dataset.task.form.one_class:
        return (dataset.encoding.labels.column,)
    return dataset.classes if dataset.task.form.columns else ()


def _of_label(dataset: Dataset, place: int, column: str) -> Variants:
    labels, ranged = dataset.records.labels, False
    if labels.ndim == 1:
        values, names, true = np.arange(len(dataset.classes)), dataset.classes, labels.numpy()
    else:
        encoder = dataset.encoding.labels
        mean, spread = encoder.scale if isinstance(encoder, Values) else (0, 1)
        shown = (labels.numpy() * spread + mean)[:, place]
        examples, names, true, ranged = _of_numbers(shown)
        values = labels[:, place].numpy()[examples]

    def records(rows: Ints, value: int) -> Records:
        changed = labels[torch.from_numpy(rows)]
        changed.view(len(rows), -1)[:, place] = values[value].item()
        return replace(dataset.records[rows], labels=changed)

    return Variants(column, names, true, records, ranged)


def _of_input(dataset: Dataset, column: str) -> Variants:
    encoding = dataset.encoding
    table = joined([each.select(encoding.columns) for each in dataset.tables])
    cells, ranged = table.arrow[column], False
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        examples, names, true, ranged = _of_numbers(cells.cast(pa.float64(), False).to_numpy())
    elif pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
        raise table.fault(column, f"holds {cells.type}", "Choose one of plain values.")
    else:
        texts = pc.fill_null(cells.cast(pa.string()), "").to_numpy()
        found, examples, true = np.unique(texts, return_index=True, return_inverse=True)
        names = tuple(found.tolist())

    def records(rows: Ints, value: int) -> Records:
        same = cells.take(np.full(len(rows), examples[value]))
        changed = table.arrow.take(rows).set_column(encoding.columns.index(column), column, same)
        inputs = Records.unlabelled(encoding.inputs(Table(changed, table.where)))
        return replace(inputs, labels=dataset.records[rows].labels)

    return Variants(column, names, true, records, ranged)


def _of_numbers(values: Floats) -> tuple[Ints, tuple[str, ...], Ints, bool]:
    """For each value a row that has it, and its name. Many values become ranges of equal counts."""
    distinct, examples, true = np.unique(values, return_index=True, return_inverse=True)
    if len(distinct) <= _MOST_NUMBERS:
        return examples, tuple("" if np.isnan(x) else f"{x:g}" for x in distinct), true, False
    ends = np.nanquantile(values, np.arange(1, _RANGES) / _RANGES)
    places = np.where(np.isnan(values), _RANGES, np.searchsorted(ends, values))
    true, order = np.unique(places, return_inverse=True)[1], np.argsort(values, kind="stable")
    ranges = [order[true[order] == place] for place in range(true.max() + 1)]
    spans = (values[rows[[0, -1]]] for rows in ranges)
    names = tuple("" if np.isnan(low) else f"{low:.4g} to {high:.4g}" for low, high in spans)
    return np.array([rows[len(rows) // 2] for rows in ranges]), names, true, True
