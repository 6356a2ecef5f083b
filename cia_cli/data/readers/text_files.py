"""Text files, which may be compressed: their bytes, and the table in those of JSON Lines."""

import codecs
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Set
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.json

from cia_cli.base.errors import InputError, listed, refusing
from cia_cli.data.guards import require_text

AS_JSON = pa.struct({"json": pa.string()})
"""A message that is kept as its JSON text."""
_BLOCK_BYTES = 2**24
# RuntimeError is zipfile's, for a password or an unknown method.
_DAMAGED = (OSError, EOFError, RuntimeError, lzma.LZMAError, zipfile.error, zlib.error)


def _only_file_in(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX"))]
        if len(names) != 1:
            raise InputError(
                f"{path} holds {len(names):,} files, and not one table: {listed(names)}.",
                "Unpack it, and give the table or the folder.",
            )
        return archive.open(names[0])


_UNPACKERS: dict[str, Callable[[Path], IO[bytes]]] = {
    ".gz": partial(pa.input_stream, compression="gzip"),
    ".bz2": partial(pa.input_stream, compression="bz2"),
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".lz4": partial(pa.input_stream, compression="lz4"),
    ".xz": lzma.open,
    ".zip": _only_file_in,
}


def format_of(path: Path) -> str:
    """Its extension, or for a compressed file the one before that."""
    return (Path(path.stem) if path.suffix.lower() in _UNPACKERS else path).suffix.lower()


def read_utf8(path: Path, remedy: str) -> bytes:
    """Without a byte-order mark. The `remedy` is for a file that is no such text."""
    require_text(path.stat().st_size, f"The file {path}")
    content = _unpacked(path) if path.suffix.lower() in _UNPACKERS else path.read_bytes()
    try:
        content.decode("utf-8")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}).", remedy) from error
    if not (content := content.removeprefix(codecs.BOM_UTF8)).strip():
        raise InputError(f"{path} is empty.", "Give a file that holds records.")
    return content


def _unpacked(path: Path) -> bytes:
    blocks, size = [], 0
    cause, unpack = f"{path} cannot be unpacked as {path.suffix}", _UNPACKERS[path.suffix.lower()]
    remedy = "Give a whole copy, under the extension of its compression. Or unpack it."
    with refusing(cause, remedy, *_DAMAGED), unpack(path) as file:
        while block := file.read(_BLOCK_BYTES):
            require_text(size := size + len(block), f"The start of {path}")
            blocks.append(block)
    return b"".join(blocks)


def read_json_lines(path: Path, as_typed: Set[str] = frozenset()) -> pa.Table:
    """An object on each line. Lists and objects within it stay nested.

    Arrow would make dates of texts and one shape of all messages, so it is not shown the keys
    that are wanted `as_typed`.
    """
    content = read_utf8(path, "Save it as UTF-8.")
    if content.lstrip().startswith(b"["):
        raise InputError(
            f"{path} is a JSON list, and not JSON Lines.",
            "Write one object a line, as pandas does with to_json(orient='records', lines=True).",
        )
    remedy = (
        "Write one object a line, of at most 1 MB, with one type for each key. Write a gap as "
        "null, since JSON has no NaN. Rows count from 0."
    )
    with refusing(f"{path} is not a table in JSON Lines", remedy, pa.ArrowException, ValueError):
        content, columns = _taken_out(content, as_typed) if as_typed else (content, {})
        # In one block, an error's row counts from the start of the file.
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(content), options)
        for name, cells in columns.items():
            table = table.set_column(table.column_names.index(name), name, cells)
        return table


def _taken_out(content: bytes, keys: Set[str]) -> tuple[bytes, dict[str, pa.Array]]:
    """The lines with null for those keys, and the keys' columns."""
    rows = []
    for place, line in enumerate(filter(bytes.strip, content.splitlines())):
        try:
            rows.append({**json.loads(line)})
        except (ValueError, TypeError) as error:
            raise ValueError(f"row {place} is no JSON object") from error
    present = keys & {key for row in rows for key in row}
    columns = {key: pa.array([_kept(key, row.get(key)) for row in rows]) for key in present}
    return "\n".join(json.dumps(row | dict.fromkeys(present)) for row in rows).encode(), columns


def _kept(key: str, cell: object) -> object:
    """A number is as Python prints it, since that is how a trainer's code would write it."""
    if isinstance(cell, list) and key != "tools" and all(isinstance(each, dict) for each in cell):
        return [{"json": json.dumps(each)} for each in cell]
    if isinstance(cell, dict) or (key == "tools" and isinstance(cell, list)):
        return json.dumps(cell)
    return cell if cell is None or isinstance(cell, list) else str(cell)
