"""Keeps a table's encoded pictures in a temporary file, from which they are read one by one."""

import mmap
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import pyarrow as pa

from cia_cli.base.errors import InputError, is_full_disk

BATCH_BYTES = 2**22
"""About how much of a source to read at once."""
MOST_UNSPOOLED = 2**24
_READS_BETWEEN_RELEASES = 16
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_reads = count()


def spooled(batches: Iterable[pa.RecordBatch], pictures: Sequence[str], where: object) -> pa.Table:
    """The table of those `batches`, whose columns of `pictures` take no memory.

    The file has no name, so nobody else can open it, and it goes when the table does.
    """
    remaining, others = iter(batches), []
    schema = (first := next(remaining)).schema
    try:
        with tempfile.TemporaryFile() as file:
            with pa.ipc.new_stream(file, first.select(pictures).schema) as writer:
                for batch in chain([first], remaining):
                    writer.write(batch.select(pictures))
                    others.append(batch.drop_columns(pictures))
            file.flush()
            _mappings.add(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        if not is_full_disk(error):
            raise
        raise InputError(
            f"There is no room in {tempfile.gettempdir()} for a copy of the pictures of {where}.",
            "Free some space, or name another folder in the environment variable TMPDIR.",
        ) from error
    whole = []
    for on_disk, rest in zip(pa.ipc.open_stream(pa.py_buffer(mapping)), others, strict=True):
        columns = [(on_disk if name in pictures else rest)[name] for name in schema.names]
        whole.append(pa.record_batch(columns, schema=schema))
        _release()
    return pa.Table.from_batches(whole)


@dataclass(frozen=True, slots=True)
class Cell:
    """A cell of a column, which is read only when it is asked for."""

    chunk: pa.Array
    place: int

    def read(self) -> Any:
        if next(_reads) % _READS_BETWEEN_RELEASES == 0:
            _release()
        return self.chunk[self.place].as_py()

    def __reduce__(self) -> Any:
        # Another process gets this cell, and not its whole chunk.
        return Cell, (pa.array([self.read()], self.chunk.type), 0)


def cells(column: pa.ChunkedArray) -> list[Cell]:
    return [Cell(chunk, place) for chunk in column.chunks for place in range(len(chunk))]


def _release() -> None:
    """A page of a mapped file counts as the process's memory from when it is read until this."""
    for mapping in _mappings if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)
