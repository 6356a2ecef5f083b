"""Text files, which may be compressed: their bytes, and the table in those of JSON Lines."""

import codecs
import lzma
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.json

from cia_cli.base.errors import InputError, listed, refusing
from cia_cli.data.guards import MAX_TEXT_BYTES, require_bytes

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
    require_bytes(path.stat().st_size, f"The file {path}", MAX_TEXT_BYTES)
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
            require_bytes(size := size + len(block), f"The start of {path}", MAX_TEXT_BYTES)
            blocks.append(block)
    return b"".join(blocks)


def read_json_lines(path: Path) -> pa.Table:
    """An object on each line. Lists and objects within it stay nested."""
    content = read_utf8(path, "Save it as UTF-8.")
    if content.lstrip().startswith(b"["):
        raise InputError(
            f"{path} is a JSON list, and not JSON Lines.",
            "Write one object a line, as pandas does with to_json(orient='records', lines=True).",
        )
    # In one block, an error's row counts from the start of the file.
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    remedy = (
        "Write one object a line, of at most 1 MB, with one type for each key. Write a gap as "
        "null, since JSON has no NaN. Rows count from 0."
    )
    with refusing(f"{path} is not a table in JSON Lines", remedy, pa.ArrowException):
        return pyarrow.json.read_json(pa.BufferReader(content), options)
