"""Records that were handed over for an estimator, kept in the form that it takes them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from cia_cli.base.errors import InputError, listed, refusing
from cia_cli.data.encoding import input_columns
from cia_cli.data.labels import label_columns
from cia_cli.data.named import locate
from cia_cli.data.predictions import has_labels
from cia_cli.data.table import Table, is_array, is_string, read_parts
from cia_cli.schema.profile import DataOptions

_FORMS = "Give a pair (X, y), a data frame with the label's column, or the path of a table."
# A wider array holds pixels or an embedding, and no column that names a person.
_MOST_COLUMNS = 256


@dataclass(frozen=True)
class Sample:
    inputs: Any
    """An array, a sparse matrix, a list or a data frame."""
    labels: Any
    """An array with a row for each record, or None."""
    table: Table
    """Every column that was given, also those that are no inputs."""

    @classmethod
    def read(cls, given: Any, name: str, features: Sequence[Any], options: DataOptions) -> "Sample":
        """`name` is the argument's, and `features` are the columns that the estimator names."""
        if given is None:
            cause = (
                f"The audit of an estimator needs members and non_members, and {name} is missing."
            )
            raise InputError(cause, _FORMS)
        if isinstance(given, str | PathLike):
            parts = read_parts(locate(str(given)), options, name)
            table = parts[0] if name == "members" else parts[-1]
            return cls(_of_file(table, features, options), _labels(table, options), table)
        labels: Any
        inputs, labels = given if _is_pair(given) else (given, None)
        with refusing(f"{name} cannot be read", _FORMS, TypeError, ValueError, IndexError):
            if sparse.issparse(inputs):
                inputs = inputs.tocsr()
            elif not (is_frame(inputs) or isinstance(inputs, list)):
                inputs = np.asarray(inputs)
            table = Table(as_columns(inputs, _MOST_COLUMNS), name)
            labels = labels.toarray() if sparse.issparse(labels) else labels
            if labels is not None and len(labels := np.asarray(labels)) != len(table):
                raise ValueError(f"X has {len(table):,} rows, and y has {len(labels):,}")
        if is_frame(inputs):
            spare = {options.client_column, options.group_column}
            if labels is None:
                labels = _labels(table, options)
                spare |= set(label_columns(options.label, table.names))
            columns = _names(inputs)
            chosen = features or options.inputs or [n for n in columns if n not in spare]
            _require_columns(name, chosen, columns)
            inputs = inputs.select(chosen) if isinstance(inputs, pa.Table) else inputs[list(chosen)]
        is_column = labels is not None and labels.shape[1:] == (1,)
        return cls(inputs, labels[:, 0] if is_column else labels, table)


def is_frame(inputs: Any) -> bool:
    return hasattr(inputs, "columns")


def stacked(first: Any, second: Any) -> Any:
    """The rows of both inputs, in the form that they have."""
    cause, remedy = "members and non_members do not go together", "Give both in the same form."
    with refusing(cause, remedy, Exception):
        if sparse.issparse(first):
            return sparse.vstack([first, sparse.csr_matrix(second)], format="csr")
        if isinstance(first, pa.Table):
            return pa.concat_tables([first, second], promote_options="permissive")
        if not is_frame(first):
            return [*first, *second] if isinstance(first, list) else np.concatenate([first, second])
        both = import_module(type(first).__module__.partition(".")[0]).concat([first, second])
        # pandas turns categories into text where the two sides have different ones.
        lost = [n for n in _names(first) if str(first[n].dtype) == "category" != str(both[n].dtype)]
        return both.astype(dict.fromkeys(lost, "category")) if lost else both


def as_columns(inputs: Any, most: int | None = None) -> pa.Table:
    """An array's columns are named x0, x1 and so on. It gives none if it has more than `most`."""
    if is_frame(inputs):
        return pa.table({str(name): _cells(inputs[name]) for name in _names(inputs)})
    if isinstance(inputs, list):
        # An array of texts would pad each to the longest, and one of mixed rows makes all text.
        inputs = np.array(inputs, dtype=object)
    rows = inputs.shape[0]
    if sparse.issparse(inputs) or inputs.size > rows * (most or inputs.size):
        return pa.table({"x": pa.nulls(rows)})
    return pa.table({f"x{n}": _cells(c) for n, c in enumerate(inputs.reshape(rows, -1).T)})


def _cells(column: Any) -> pa.Array:
    values = np.asarray(column)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(list(map(str, values)))


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2


def _names(frame: Any) -> list[Any]:
    return list(frame.column_names if isinstance(frame, pa.Table) else frame.columns)


def _require_columns(where: str, wanted: Sequence[Any], present: Sequence[Any]) -> None:
    if lacking := [str(name) for name in wanted if name not in present]:
        raise InputError(
            f"{where} lacks the estimator's columns {listed(lacking)}.",
            "Give the records with the columns that it was fitted on.",
        )


def _labels(table: Table, options: DataOptions) -> Any:
    if not has_labels(table, options):
        return None
    names = label_columns(options.label, table.names)
    cells = [table.filled(name, "The setting data.label") for name in names]
    if len(names) == 1 and not is_array(cells[0].type):
        return cells[0].to_numpy()
    matrix = np.hstack([table.matrix(name, "Write each label as a number.") for name in names])
    return matrix[:, 0] if matrix.shape[1] == 1 else matrix


def _of_file(table: Table, features: Sequence[str], options: DataOptions) -> Any:
    """A data frame for an estimator that names its columns, and otherwise texts or an array."""
    if features:
        _require_columns(table.where, features, table.arrow.column_names)
        chosen = table.select(features).arrow
        return chosen.to_pandas() if find_spec("pandas") else chosen
    names = input_columns(table, options, recorded=True)
    if len(names) == 1 and is_string(table.column(names[0]).type):
        return list(table.texts(names[0], "The setting data.inputs"))
    if len(names) == 1 and is_array(table.column(names[0]).type):
        return table.array(names[0])
    remedy = "Give the pair (X, y) as the estimator takes it, or choose columns with data.inputs."
    return np.column_stack([table.numbers(name, remedy) for name in names])
