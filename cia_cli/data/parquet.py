"""Reads pictures or rows of numbers from Parquet."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from PIL import Image

from cia_cli.data.dataset import Dataset
from cia_cli.data.images import as_shown
from cia_cli.data.records import Records
from cia_cli.errors import InputError, unknown_name

MAX_CLASSES = 1000
MAX_PIXEL_BYTES = 16 * 10**9

_LAYOUT = "Give a Parquet file, or a folder with train.parquet and, if you have one, test.parquet."


def load_parquet(path: Path, label: str, client_column: str | None) -> Dataset:
    train, test = _read_parts(path)
    sites = None
    if client_column is not None:
        sites = tuple(map(str, _column(train, client_column, path).to_pylist()))
    columns = _input_columns(train, {label, client_column}, path)
    wanted = [label, *columns]
    parts = [
        pa.table({name: _column(part, name, path) for name in wanted})
        for part in (train, test)
        if part is not None
    ]
    table = _joined(parts, path)
    labels, classes = _labels(table[label], label)
    if test is not None and not torch.isin(labels[len(train) :], labels[: len(train)]).any():
        raise InputError(
            f"No class in the test part of {path} occurs in its training part.",
            "If the test part is unlabelled, give only the training file with --data.",
        )
    first = table[columns[0]]
    if _is_picture(first.type):
        stored = _pictures(first, f"the column '{columns[0]}' of {path}")
    else:
        stored = _numbers(table.select(columns))
    return Dataset(Records(stored, labels), classes, len(train), sites)


def _read_parts(path: Path) -> tuple[pa.Table, pa.Table | None]:
    if not path.is_dir():
        return _read([path]), None
    train, test = (sorted(path.glob(f"{part}*.parquet")) for part in ("train", "test"))
    if not train:
        raise InputError(f"The folder {path} has no train.parquet.", _LAYOUT)
    return _read(train), _read(test) if test else None


def _read(files: list[Path]) -> pa.Table:
    tables = []
    for file in files:
        try:
            tables.append(pq.ParquetFile(file).read())
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{file} is not a whole Parquet file: {str(error).splitlines()[0]}", _LAYOUT
            ) from error
        if repeated := [name for name, n in Counter(tables[-1].column_names).items() if n > 1]:
            raise InputError(f"{file} has several columns named '{repeated[0]}'.", "Rename them.")
    table = _joined(tables, files[0].parent)
    if not len(table):
        raise InputError(f"{files[0]} has no rows.", "Give a file that holds records.")
    return table


def _joined(tables: list[pa.Table], path: Path) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The files in {path} disagree: {error}.", "Give each column one type in all of them."
        ) from error


def _column(table: pa.Table, name: str, path: Path) -> pa.ChunkedArray:
    if name not in table.column_names:
        error = unknown_name("column", name, table.column_names)
        raise InputError(
            f"{path} has no column '{name}'.",
            f"{error.remedy} --label and --client-column name the columns.",
        )
    column = table[name]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    # Arrow computes little on these two types.
    if plain := {pa.string_view(): pa.large_string(), pa.float16(): pa.float32()}.get(column.type):
        column = column.cast(plain)
    gap = pc.index(column.is_null(nan_is_null=True), True).as_py()
    if gap >= 0:
        raise InputError(
            f"The column '{name}' of {path} is empty in row {gap} (counting from 0).",
            "Fill the gaps or drop those rows.",
        )
    return column


def _is_picture(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _input_columns(table: pa.Table, reserved: set[str | None], path: Path) -> list[str]:
    """The one column of pictures or, if there is none, every column that has no other job."""
    # pandas saves its index as columns, and a row's number is no feature.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    others = [name for name in table.column_names if name not in reserved and name not in index]
    pictures = [name for name in others if _is_picture(table[name].type)]
    if len(pictures) > 1:
        raise InputError(
            f"{path} has several columns of pictures: {', '.join(pictures)}.", "Keep one of them."
        )
    if not others:
        raise InputError(f"{path} has no column to learn from.", "Add pictures or numbers.")
    return pictures or others


def _labels(column: pa.ChunkedArray, name: str) -> tuple[torch.Tensor, tuple[str, ...]]:
    remedy = "Name the column of classes with --label."
    try:
        classes = pc.unique(column).sort()
    except pa.ArrowException as error:
        raise InputError(
            f"The label column '{name}' holds {column.type}, not classes.", remedy
        ) from error
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"The label column '{name}' has {len(classes):,} distinct value(s), "
            f"and a classifier needs 2 to {MAX_CLASSES:,}.",
            remedy,
        )
    labels = pc.index_in(column, value_set=classes).to_numpy().astype(np.int64)
    return torch.from_numpy(labels), tuple(map(str, classes.to_pylist()))


def _numbers(table: pa.Table) -> torch.Tensor:
    """The columns, each scaled to mean 0 and variance 1."""
    features = np.empty((len(table), table.num_columns), dtype=np.float32)
    for place, name in enumerate(table.column_names):
        try:
            values = table[name].cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise InputError(
                f"The column '{name}' holds {table[name].type}, not numbers.",
                "Drop it or encode it as numbers. If it names the client, use --client-column.",
            ) from error
        if not np.isfinite(values).all():
            raise InputError(f"The column '{name}' holds an infinite value.", "Drop those rows.")
        # Sorted, so that rounding does not depend on the order of the rows.
        ordered = np.sort(values)
        features[:, place] = (values - ordered.mean()) / (ordered.std() or 1)
    return torch.from_numpy(features)


def _pictures(column: pa.ChunkedArray, where: str) -> torch.Tensor:
    if pa.types.is_struct(column.type):
        column = pc.struct_field(column, "bytes")
    height, width, _ = shape = _decode(column[0].as_py(), 0, where).shape
    if len(column) * height * width * 3 > MAX_PIXEL_BYTES:
        raise InputError(
            f"{len(column):,} pictures of {width}x{height} pass the limit of "
            f"{MAX_PIXEL_BYTES / 1e9:g} GB of pixels.",
            "Use fewer or smaller pictures.",
        )
    pixels = np.empty((len(column), 3, height, width), dtype=np.uint8)
    grey = True
    for row, content in enumerate(column):
        picture = _decode(content.as_py(), row, where)
        if picture.shape != shape:
            raise InputError(
                f"The picture of record {row} in {where} is {picture.shape[1]}x{picture.shape[0]}, "
                f"and the first is {width}x{height}.",
                "Resize the pictures to one size.",
            )
        pixels[row] = picture.transpose(2, 0, 1)
        grey = grey and bool((picture == picture[..., :1]).all())
    return torch.from_numpy(pixels[:, :1].copy() if grey else pixels)


def _decode(content: bytes | None, row: int, where: str) -> np.typing.NDArray[np.uint8]:
    try:
        with Image.open(io.BytesIO(content or b"")) as image:
            return np.asarray(as_shown(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"The picture of record {row} in {where} is missing, damaged or oversized.",
            "Replace it or drop that row. The file must hold each picture's bytes, not its path. "
            "If the column is not of pictures, drop the column.",
        ) from error
