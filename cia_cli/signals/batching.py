"""Cuts records into batches. Texts go by length, so that little of a batch is padding."""

from collections.abc import Iterator

import torch

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import MASK, Records, Rows, lengths_of

# A token's logits, their softmax and their gradient take up to 2 MB.
_TOKENS_ON_CPU, _TOKENS_ON_GPU = 512, 4096


def batches(records: Records, size: int, runtime: Runtime) -> Iterator[tuple[Rows, Records]]:
    """At most `size` at a time, each with its rows, and on the runtime's device."""
    mask, first = records.fields.get(MASK), 0
    lengths = lengths_of(mask) if mask is not None and mask.ndim == 2 else None
    order = None if lengths is None else lengths.argsort(descending=True, stable=True)
    tokens = _TOKENS_ON_GPU if runtime.accelerated else _TOKENS_ON_CPU
    while first < len(records):
        rows: Rows = slice(first, first + size)
        if lengths is not None and order is not None:
            rows = order[rows][: max(tokens // int(lengths[order[first]].clamp_min(1)), 1)]
        yield rows, (batch := records[rows]).to(runtime.device)
        first += len(batch)


def in_order(parts: list[tuple[Rows, torch.Tensor]]) -> torch.Tensor:
    """Joins the values of those batches, in the order of the records."""
    joined = torch.empty_like(torch.cat([values for _, values in parts]))
    for rows, values in parts:
        joined[rows] = values
    return joined
