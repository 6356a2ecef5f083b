"""A user's table, whatever it was read from, and checked access to its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.base.references import is_reference
from cia_cli.data.limits import require_rows
from cia_cli.data.readers.arrays import read_npz, read_provided
from cia_cli.data.readers.delimited import read_delimited
from cia_cli.data.readers.folders import read_pictures
from cia_cli.data.readers.json_lines import read_json_lines
from cia_cli.data.readers.parquet import is_parquet, read_parquet
from cia_cli.data.readers.spreadsheet import read_spreadsheet
from cia_cli.data.readers.text_files import format_of
from cia_cli.schema.profile import DataOptions

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NOT_READ = (".pkl", ".pickle", ".pt", ".pth", ".npy", ".arrow", ".feather", ".h5", ".tar", ".tgz")
_IN_A_FOLDER = (".parquet", ".csv", ".npz")
_ALSO_IN_A_FOLDER = (".jsonl", ".xlsx", ".tsv", ".data", ".csv.*", ".tsv.*", ".jsonl.*")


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

    def filled(self, name: str, flag: str = "--input") -> pa.ChunkedArray:
        """A column that must have no gap."""
        column = self.column(name, flag)
        gap = pc.index(column.is_null(nan_is_null=True), True).as_py()
        if gap >= 0:
            raise InputError(
                f"The column '{name}' of {self.where} is empty in row {gap} (counting from 0).",
                "Fill the gaps or drop those rows.",
            )
        return column

    def is_filled(self, name: str) -> bool:
        return (
            name in self.names and not pc.any(self.column(name).is_null(nan_is_null=True)).as_py()
        )

    def texts(self, name: str, flag: str) -> tuple[str, ...]:
        return tuple(map(str, self.filled(name, flag).to_pylist()))


def read_parts(
    source: str, options: DataOptions, flag: str = "--data"
) -> tuple[Table, Table | None]:
    """The training part, and the test part if the source has one."""
    path = Path(source)
    if is_reference(source):
        return _checked([read_provided(source, flag)], source), None
    if path.is_dir():
        train, test = _folder_parts(path, options)
    else:
        train, test = ([part] if part is not None else [] for part in _file_parts(path, options))
    return _checked(train, source), _checked(test, f"The test part of {source}") if test else None


def joined(tables: list[pa.Table], where: str) -> pa.Table:
    """A column that is text in one table is text in all: "3+" may be missing from a small file."""
    texts = {f.name for table in tables for f in table.schema if pa.types.is_string(f.type)}
    try:
        tables = [_with_text(table, texts) for table in tables]
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The files of {where} disagree: {error}.", "Give each column one type in all of them."
        ) from error


def _with_text(table: pa.Table, names: set[str]) -> pa.Table:
    for place, field in enumerate(table.schema):
        if field.name in names and pa.types.is_integer(field.type):
            table = table.set_column(place, field.name, table[place].cast(pa.string()))
    return table


def _file_parts(path: Path, options: DataOptions) -> tuple[pa.Table, pa.Table | None]:
    suffix, names = format_of(path), {options.client_column, options.group_column}
    if suffix == ".npz":
        return read_npz(path, options.label)
    if suffix in _NOT_READ:
        raise InputError(f"{path} is in a format that is not read.", "Save it as CSV or Parquet.")
    if is_parquet(path):
        return read_parquet(path), None
    if suffix in _JSON_LINES:
        return read_json_lines(path), None
    read = read_spreadsheet if suffix in _SPREADSHEETS else read_delimited
    return read(path, options.label, names), None


def _folder_parts(folder: Path, options: DataOptions) -> tuple[list[pa.Table], list[pa.Table]]:
    # Beside folders of pictures, a train.jsonl only describes them.
    has_folders = any(each.is_dir() and each.name[0] != "." for each in folder.iterdir())
    for suffix in _IN_A_FOLDER + (() if has_folders else _ALSO_IN_A_FOLDER):
        train, test = (sorted(folder.glob(f"{part}*{suffix}")) for part in ("train", "test"))
        if train:
            return [_file_parts(f, options)[0] for f in train], [
                _file_parts(f, options)[0] for f in test
            ]
    if not (folder / "train").is_dir():
        return [read_pictures(folder)], []
    held_out = [folder / name for name in ("test", "val") if (folder / name).is_dir()]
    return [read_pictures(folder / "train")], [read_pictures(each) for each in held_out[:1]]


def _checked(tables: list[pa.Table], where: str) -> Table:
    for table in tables:
        if repeated := [name for name, n in Counter(table.column_names).items() if n > 1]:
            raise InputError(
                f"{where} has several columns named '{repeated[0]}'.",
                f"Rename them.{_header_hint(table.column_names)}",
            )
    table = joined(tables, where)
    if not len(table):
        raise InputError(f"{where} has no rows.", "Give a file that holds records.")
    require_rows(len(table), where)
    return Table(table, where)


def _header_hint(names: Sequence[str]) -> str:
    if not any(re.fullmatch(r"-?[\d.,]+", name) for name in names):
        return ""
    return " If the first line is a record, add a header above it that names every column."
