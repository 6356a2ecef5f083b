"""A user's table, whatever it was read from, and checked access to its columns."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import InputError, refusing, unknown_name
from cia_cli.base.references import is_reference
from cia_cli.data.guards import require_rows
from cia_cli.data.readers.arrays import is_parquet, read_npz, read_parquet, read_provided
from cia_cli.data.readers.arrays import is_picture as is_picture
from cia_cli.data.readers.delimited import read_delimited
from cia_cli.data.readers.folders import read_pictures
from cia_cli.data.readers.spreadsheet import read_spreadsheet
from cia_cli.data.readers.text_files import format_of, read_json_lines
from cia_cli.schema.profile import DataOptions

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NOT_READ = (".pkl", ".pickle", ".pt", ".pth", ".npy", ".arrow", ".feather", ".h5", ".tar", ".tgz")
_IN_A_FOLDER = (".parquet", ".csv", ".npz")
_ALSO_IN_A_FOLDER = (".jsonl", ".xlsx", ".tsv", ".data", ".csv.*", ".tsv.*", ".jsonl.*")
_OF_TEXT = (
    *("text", "prompt", "completion", "instruction", "input", "output", "context", "response"),
    *("question", "answer", "messages", "conversations"),
)
_PLAIN = (
    "Write plain numbers with no units or thousands separators, and leave gaps empty. Or choose "
    "the columns with --input."
)


def is_string(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_array(kind: pa.DataType) -> bool:
    lists = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return isinstance(kind, pa.FixedShapeTensorType) or any(is_list(kind) for is_list in lists)


def is_chat(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(is_list and pa.types.is_struct(kind.value_type))


@dataclass(frozen=True)
class Table:
    arrow: pa.Table
    where: str
    """For messages."""

    def __len__(self) -> int:
        return len(self.arrow)

    @property
    def names(self) -> list[str]:
        """Without an index that pandas saved."""
        index = (self.arrow.schema.metadata or {}).get(b"index", b"").decode().split("\n")
        return [name for name in self.arrow.column_names if name not in index]

    def column(self, name: str, flag: str = "--input") -> pa.ChunkedArray:
        if name not in self.arrow.column_names:
            error = unknown_name("column", name, self.arrow.column_names[:50])
            raise InputError(
                f"{self.where} has no column '{name}'.",
                f"{error.remedy} {flag} names the column.{_header_hint(self.arrow.column_names)}",
            )
        column = self.arrow[name]
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        # Arrow computes little on these two types.
        plain = {pa.string_view(): pa.large_string(), pa.float16(): pa.float32()}
        return column.cast(plain[column.type]) if column.type in plain else column

    def select(self, names: Iterable[str], flag: str = "--input") -> "Table":
        return Table(pa.table({name: self.column(name, flag) for name in names}), self.where)

    def fault(self, name: str, problem: str, remedy: str) -> InputError:
        """The error for a column that has that `problem`."""
        return InputError(f"The column '{name}' of {self.where} {problem}.", remedy)

    def filled(self, name: str, flag: str = "--input") -> pa.ChunkedArray:
        """A column that must have no gap."""
        column = self.column(name, flag)
        if (gap := pc.index(column.is_null(nan_is_null=True), True).as_py()) >= 0:
            problem = f"is empty in row {gap} (counting from 0)"
            raise self.fault(name, problem, "Fill the gaps or drop those rows.")
        return column

    def is_filled(self, name: str) -> bool:
        return name in self.names and not np.any(self.column(name).is_null(nan_is_null=True))

    def texts(self, name: str, flag: str) -> tuple[str, ...]:
        return tuple(map(str, self.filled(name, flag).to_pylist()))

    def numbers(self, name: str, remedy: str = _PLAIN) -> Floats:
        cells = self.column(name)
        try:
            values: Floats = cells.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise self.fault(name, f"holds {_no_numbers(cells)}", remedy) from error
        if np.isinf(values).any():
            raise self.fault(name, "holds an infinite value", "Drop those rows.")
        return values

    def array(self, name: str) -> Any:
        """A column of arrays, as one array."""
        cells = self.filled(name).combine_chunks()
        if isinstance(cells.type, pa.FixedShapeTensorType):
            return cells.to_numpy_ndarray()
        try:
            return np.array(cells.to_pylist()) + 0
        except (ValueError, TypeError) as error:
            remedy = "Give every row the same length, or choose other columns with --input."
            raise self.fault(name, "does not hold numbers of one shape", remedy) from error

    def matrix(self, name: str, remedy: str) -> Floats:
        """Rows x numbers, from a column of numbers or of arrays that has no gap."""
        holds_arrays = is_array(self.filled(name).type)
        values = self.array(name) if holds_arrays else self.numbers(name, remedy)
        if not np.isfinite(values).all():
            raise self.fault(name, "holds NaN or infinity", "Drop those rows.")
        return np.asarray(values.reshape(len(self), -1), np.float64)


def _no_numbers(cells: pa.ChunkedArray) -> str:
    """Says what a column holds in place of numbers."""
    if not is_string(cells.type):
        return f"{cells.type}, which is neither numbers nor categories"
    # The first that is no number in either spelling, or else the first with a comma.
    plain = (r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$", r"^[^,]*$")
    odd = (pc.index(pc.match_substring_regex(cells, each), False).as_py() for each in plain)
    row = next((row for row in odd if row >= 0), 0)
    return f"numbers, but '{cells[row]}' in row {row} (counting from 0)"


def read_parts(source: str, options: DataOptions, flag: str = "--data") -> list[Table]:
    """The training part, and the test part if the source has one."""
    path = Path(source)
    if is_reference(source):
        parts = [[read_provided(source, flag)]]
    elif path.is_dir():
        parts = _folder_parts(path, options)
    else:
        parts = [[part] for part in _file_parts(path, options)]
    names = source, f"The test part of {source}"
    return [_checked(files, where) for files, where in zip(parts, names, strict=False) if files]


def text_columns(options: DataOptions) -> set[str]:
    """Those that are read as they were typed, since a trainer made tokens of them."""
    if not options.format or options.preprocess:
        return set()
    named = {*(options.inputs or _OF_TEXT), options.answer or "", "tools", "chat_template_kwargs"}
    return named - {options.label, "input_ids"}


def joined(tables: Sequence[Table]) -> Table:
    """A column that is text in one table is text in all: "3+" may be missing from a small file."""
    texts = {f.name for table in tables for f in table.arrow.schema if pa.types.is_string(f.type)}
    where, remedy = tables[0].where, "Give each column one type in all of them."
    with refusing(f"The files of {where} disagree", remedy, pa.ArrowException):
        alike = [_with_text(table.arrow, texts) for table in tables]
        return Table(pa.concat_tables(alike, promote_options="permissive"), where)


def _with_text(table: pa.Table, names: set[str]) -> pa.Table:
    for place, field in enumerate(table.schema):
        if field.name in names and pa.types.is_integer(field.type):
            table = table.set_column(place, field.name, table[place].cast(pa.string()))
    return table


def _file_parts(path: Path, options: DataOptions) -> list[pa.Table]:
    suffix, names = format_of(path), {options.client_column, options.group_column}
    if suffix == ".npz":
        return read_npz(path, options.label)
    if suffix in _NOT_READ:
        raise InputError(f"{path} is in a format that is not read.", "Save it as CSV or Parquet.")
    if is_parquet(path):
        return [read_parquet(path)]
    if suffix in _JSON_LINES:
        return [read_json_lines(path, text_columns(options))]
    read = read_spreadsheet if suffix in _SPREADSHEETS else read_delimited
    return [read(path, options.label, names, text_columns(options))]


def tables_in(folder: Path, part: str) -> list[Path]:
    """The files that are joined into the `part` train or test. A folder of pictures has none."""
    # Beside folders of pictures, a train.jsonl only describes them.
    has_folders = any(each.is_dir() and each.name[0] != "." for each in folder.iterdir())
    suffixes = _IN_A_FOLDER + (() if has_folders else _ALSO_IN_A_FOLDER)
    used = next((each for each in suffixes if any(folder.glob(f"train*{each}"))), None)
    return sorted(folder.glob(f"{part}*{used}")) if used else []


def _folder_parts(folder: Path, options: DataOptions) -> list[list[pa.Table]]:
    if train := tables_in(folder, "train"):
        parts = train, tables_in(folder, "test")
        return [[_file_parts(file, options)[0] for file in part] for part in parts]
    if not (folder / "train").is_dir():
        return [[read_pictures(folder)]]
    present = [folder / name for name in ("train", "test", "val") if (folder / name).is_dir()]
    return [[read_pictures(part)] for part in present[:2]]


def _checked(tables: list[pa.Table], where: str) -> Table:
    for table in tables:
        if repeated := [name for name, n in Counter(table.column_names).items() if n > 1]:
            raise InputError(
                f"{where} has several columns named '{repeated[0]}'.",
                f"Rename them.{_header_hint(table.column_names)}",
            )
    table = joined([Table(each, where) for each in tables])
    if not len(table):
        raise InputError(f"{where} has no rows.", "Give a file that holds records.")
    require_rows(len(table), where)
    return table


def _header_hint(names: Sequence[str]) -> str:
    if not any(re.fullmatch(r"-?[\d.,]+", name) for name in names):
        return ""
    return " If the first line is a record, add a header above it that names every column."
