"""Sources whose values have types: Parquet, NumPy's .npz, and a `Dataset` from the user's code."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torch.utils.data import IterableDataset

from cia_cli.base.errors import InputError, refusing
from cia_cli.base.references import load_reference, users_code
from cia_cli.data.guards import require_bytes, require_rows
from cia_cli.data.spool import BATCH_BYTES, MOST_UNSPOOLED, spooled

_LABEL_NAMES = ("y", "labels")
_REPEATS = 8
_ITEM_PARTS = ("input", "label", "client")


def is_picture(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in (".parquet", ".pq") or file.read(4) == b"PAR1"


def read_parquet(path: Path) -> pa.Table:
    remedy = "Give a sound copy. A file in another format needs that format's extension."
    with refusing(f"{path} is not a whole Parquet file", remedy, pa.ArrowException, OSError):
        # With a buffer, a row group is read piece by piece, and not whole.
        file = pq.ParquetFile(path, buffer_size=BATCH_BYTES, pre_buffer=False)
        require_rows(rows := file.metadata.num_rows, path)
        names = file.schema_arrow.names
        pictures = [each.name for each in file.schema_arrow if is_picture(each.type)]
        size, of_pictures = _sizes(file.metadata, pictures)
        if of_pictures > MOST_UNSPOOLED and len(set(names)) == len(names):
            require_bytes(size - of_pictures, str(path))
            step = max(BATCH_BYTES * rows // of_pictures, 1)
            table = spooled(file.iter_batches(step, use_threads=False), pictures, path)
        else:
            require_bytes(size, str(path))
            table = file.read()
    # pandas saves its index as columns, and a row's number is no feature.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return table.replace_schema_metadata({"index": "\n".join(map(str, index))})


def _sizes(metadata: pq.FileMetaData, pictures: list[str]) -> tuple[int, int]:
    """The bytes of all the columns, and of those of `pictures`."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
    theirs = [each for each in chunks if each.path_in_schema.removesuffix(".bytes") in pictures]
    size, part = (sum(each.total_uncompressed_size for each in some) for some in (chunks, theirs))
    return size, part


def read_npz(path: Path, label: str) -> list[pa.Table]:
    """Each array is a column. Names that end in _train and _test make two parts."""
    cause = f"{path} is not a whole .npz file of plain arrays"
    remedy = "Save it with numpy.savez. Turn arrays of Python objects into numbers or strings."
    with refusing(cause, remedy, zipfile.BadZipFile, ValueError, EOFError):
        with zipfile.ZipFile(path) as archive:
            require_bytes(sum(entry.file_size for entry in archive.infolist()), str(path))
        with np.load(path, allow_pickle=False) as loaded:
            arrays = {name: np.asarray(loaded[name]) for name in loaded.files}
    train, test = (
        {name.removesuffix(end): array for name, array in arrays.items() if name.endswith(end)}
        for end in ("_train", "_test")
    )
    return [_table(part, path, label) for part in ((train, test) if train and test else (arrays,))]


def read_provided(reference: str, flag: str) -> pa.Table:
    """Items are (input, label), (input, label, client), or dicts of columns."""
    provided = load_reference(reference, flag)
    columns: dict[str, list[Any]] = {}
    with users_code(f"Reading the records of {reference}"):
        dataset = provided() if callable(provided) else provided
        items: Iterable[Any] = dataset
        if hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
            require_rows(len(dataset), reference)
            _require_repeatable(dataset, reference)
            items = map(dataset.__getitem__, range(len(dataset)))
        size = 0
        for count, item in enumerate(items, start=1):
            parts = _parts(item)
            for name, value in parts.items():
                columns.setdefault(name, []).append(cell := _cell(value))
                size += len(cell) if isinstance(cell, bytes) else cell.nbytes
            require_rows(count, reference)
            require_bytes(size, f"The first {count:,} records of {reference}")
        arrays = {n: v if isinstance(v[0], bytes) else np.stack(v) for n, v in columns.items()}
    return _table(arrays, reference, "label")


def _parts(item: Any) -> Mapping[str, Any]:
    parts = item if isinstance(item, Mapping) else dict(zip(_ITEM_PARTS, item, strict=False))
    if any(isinstance(value, Mapping) for value in parts.values()):
        raise InputError(
            "An item of the data set holds a dict of several inputs.",
            "Make each item one dict of columns, with the label among them, and add a --preprocess "
            "that picks the model's inputs from it.",
        )
    return parts


def _require_repeatable(dataset: Any, reference: str) -> None:
    for place in range(min(len(dataset), _REPEATS)):
        cells = ([_cell(value) for value in _parts(dataset[place]).values()] for _ in range(2))
        first, second = ([np.asarray(cell).tobytes() for cell in each] for each in cells)
        if first != second:
            raise InputError(
                f"{reference} gives other values each time for record {place}.",
                "Name the records with the transform that you evaluate with, and no augmentation.",
            )


def as_png(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=0)
    return content.getvalue()


def _cell(value: Any) -> Any:
    return as_png(value) if isinstance(value, Image.Image) else np.asarray(value)


def _table(arrays: Mapping[str, Any], where: object, wanted: str) -> pa.Table:
    lengths = {name: len(a) if getattr(a, "ndim", 1) else 0 for name, a in arrays.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        listing = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(
            f"The arrays of {where} do not have a row for each record: {listing or 'it is empty'}.",
            "Keep only the inputs, the labels and any other column of the same length.",
        )
    require_rows(next(iter(lengths.values())), where)
    others = _LABEL_NAMES if wanted == "label" else ()
    label = next((name for name in (wanted, *others) if name in arrays), None)
    with refusing(f"{where} holds values that cannot be read", "Convert them.", pa.ArrowException):
        return pa.table({wanted if n == label else n: _column(a) for n, a in arrays.items()})


def _column(values: Any) -> pa.Array:
    if isinstance(values, list):
        return pa.array(values, pa.large_binary())
    if values.size == len(values):
        return pa.array(values.reshape(-1))
    if values.dtype.kind not in "fbiu":
        raise pa.ArrowTypeError("an array with several axes must hold numbers")
    values = values.astype(np.float32) if values.dtype.kind in "fb" else values
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))
