"""Takes a trainer's batch apart into its records, without the padding and the packing."""

from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any, Literal

import numpy as np
import torch

from cia_cli.core.records import IGNORED, MASK
from cia_cli.data.encoders.token_rows import IDS
from cia_cli.runs.fed_rows import LABELS, PIXELS

Record = dict[str, np.ndarray[Any, Any]]
Kind = Literal["causal", "masked", "answers", "tags", "other"]
_TYPES, _POSITIONS = "token_type_ids", "position_ids"


def kind_of(network: Any) -> Kind:
    """How the labels of that model of transformers go with its tokens."""
    names = [each.__name__ for each in type(network).__mro__]
    endings: dict[str, Kind] = {"MaskedLM": "masked", "TokenClassification": "tags"}
    for ending, kind in endings.items():
        if any(name.endswith(ending) for name in names):
            return kind
    if not network.can_generate():
        return "other"
    return "answers" if network.config.is_encoder_decoder else "causal"


def records_in(batch: Mapping[str, Any], kind: Kind) -> list[Record]:
    """Those that have something to learn."""
    given = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor)}
    if LABELS not in given or (IDS in given) == (PIXELS in given):
        raise ValueError(
            f"a batch has {', '.join(batch)}, and not {LABELS} with either {IDS} or {PIXELS}"
        )
    wanted = (PIXELS, LABELS) if PIXELS in given else (IDS, LABELS, MASK, _TYPES, _POSITIONS)
    arrays = {name: _array(given[name]) for name in wanted if name in given}
    rows = (dict(zip(arrays, each, strict=True)) for each in zip(*arrays.values(), strict=True))
    records = (record for row in rows for record in ([row] if PIXELS in row else _texts(row, kind)))
    # A view would keep its whole batch alive.
    return [{name: np.array(values) for name, values in each.items()} for each in records]


def key_of(record: Record) -> int:
    """A hash of the content, of 64 bits."""
    content = b"|".join(record[name].tobytes() for name in sorted(record))
    return int.from_bytes(blake2b(content, digest_size=8).digest())


def padded_on_left(record: Record, width: int, padding: int) -> Record:
    length = len(record[IDS])
    blanks = {IDS: padding, LABELS: IGNORED}
    return {
        name: np.pad(values, (max(width - length, 0), 0), constant_values=blanks.get(name, 0))
        if values.shape == (length,) and values.dtype.kind == "i"
        else values
        for name, values in record.items()
    }


def _array(tensor: torch.Tensor) -> Any:
    kind = torch.float32 if tensor.is_floating_point() else torch.int32
    return tensor.detach().cpu().to(kind).numpy()


def _texts(row: Record, kind: Kind) -> Iterator[Record]:
    tokens, labels = row[IDS], row[LABELS]
    has_mask = MASK in row and row[MASK].shape == tokens.shape
    places = np.flatnonzero(row[MASK]) if has_mask else np.arange(len(tokens))
    # In a packed row, the positions count from 0 again for each record.
    starts: Any = np.flatnonzero(row[_POSITIONS][places] == 0) if _POSITIONS in row else []
    for own in filter(len, np.split(places, starts)):
        record = {IDS: tokens[own], MASK: np.ones_like(tokens[own])}
        record |= {_TYPES: row[_TYPES][own]} if _TYPES in row else {}
        if kind == "masked":
            # A hidden token is in the labels. Which ones are hidden changes with each epoch.
            yield record | {IDS: np.where(labels[own] == IGNORED, tokens[own], labels[own])}
        elif kind == "other":
            yield record | {LABELS: labels}
        else:
            learnt = labels[labels != IGNORED] if kind == "answers" else labels[own]
            if kind == "causal":
                learnt[0] = IGNORED  # Nothing predicts it, and only some collators say so.
            if (learnt != IGNORED).any():
                yield record | {LABELS: learnt}
