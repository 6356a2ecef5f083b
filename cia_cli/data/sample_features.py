"""An estimator's inputs as tensors, in which the checks can compare the records."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse

from cia_cli.base.arrays import Floats
from cia_cli.core.records import Records
from cia_cli.data.samples import as_columns

_MOST_DENSE, _MOST_WORDS, _MOST_CATEGORIES = 1024, 256, 64


def described(inputs: Any) -> tuple[Records, torch.Tensor]:
    """The numbers and categories as one tensor and each text as another; and each row's hash."""
    if sparse.issparse(inputs):
        inputs = inputs.astype(np.float64)
        inputs.sum_duplicates()
        inputs.eliminate_zeros()
        places, values = (np.split(x, inputs.indptr[1:-1]) for x in (inputs.indices, inputs.data))
        hashes = _hashes(a.tobytes() + b.tobytes() for a, b in zip(places, values, strict=True))
        is_narrow = inputs.shape[1] <= _MOST_DENSE
        tensor = _numbers(inputs.toarray()) if is_narrow else _words(places)
        return Records.unlabelled(tensor), hashes
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
        rows = inputs.reshape(len(inputs), -1)
        return Records.unlabelled(_numbers(rows)), _hashes(row.tobytes() for row in rows + 0)
    columns = as_columns(inputs).columns
    parts = [part for cells in columns for part in _parts(cells)]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if numbers := [part for part in parts if isinstance(part, np.ndarray)]:
        tensors.insert(0, _numbers(np.column_stack(numbers)))
    cells = zip(*(each.to_pylist() for each in columns), strict=True)
    named = {f"part {place}": tensor for place, tensor in enumerate(tensors)}
    return Records.unlabelled(named), _hashes(ascii(row).encode() for row in cells)


def _parts(cells: pa.ChunkedArray) -> Iterator[Floats | torch.Tensor]:
    kind = cells.type
    if pa.types.is_temporal(kind):
        yield pc.rank(cells, tiebreaker="min").to_numpy()
    elif pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        yield cells.cast(pa.float64(), safe=False).to_numpy()
    else:
        texts = list(map(str, cells.to_pylist()))
        encoded = pa.array(texts).dictionary_encode()
        if len(encoded.dictionary) <= _MOST_CATEGORIES:
            yield np.eye(len(encoded.dictionary))[encoded.indices.to_numpy()]
        else:
            yield _words([zlib.crc32(word.encode()) for word in text.split()] for text in texts)


def _numbers(values: Any) -> torch.Tensor:
    """A gap becomes the column's mean, and a further column marks it."""
    known = np.ma.masked_invalid(values.astype(np.float64))
    gaps = np.ma.getmaskarray(known)
    # Centred first, so that large numbers such as times keep their differences in 32 bits.
    centred = (known - known.mean(axis=0)).filled(0).clip(-1e15, 1e15)
    return torch.tensor(np.hstack([centred, gaps[:, gaps.any(axis=0)]]), dtype=torch.float32)


def _words(rows: Iterable[Any]) -> torch.Tensor:
    """Numbered from 1, with 0 to fill a row."""
    kept = [torch.tensor(row[:_MOST_WORDS], dtype=torch.int64) + 1 for row in rows]
    return torch.nn.utils.rnn.pad_sequence(kept, batch_first=True)


def _hashes(rows: Iterable[bytes]) -> torch.Tensor:
    joined = bytearray().join(hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return torch.frombuffer(joined, dtype=torch.int64)
