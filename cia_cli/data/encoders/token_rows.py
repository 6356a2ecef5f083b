"""Rows of tokens as tensors of one width, and records that are tokens already."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from cia_cli.base.errors import InputError
from cia_cli.core.records import IGNORED, MASK
from cia_cli.data.guards import require_bytes
from cia_cli.data.table import Table, is_array

Row = dict[str, list[int]]
IDS = "input_ids"
_LOSS_MASKS = ("completion_mask", "assistant_masks")
TOKEN_COLUMNS = (MASK, "token_type_ids", "labels", *_LOSS_MASKS)


@dataclass(frozen=True)
class TokenRows:
    """Takes the column input_ids, and those that go with it, as they are."""

    most: int
    padding: int
    generates: bool

    def __call__(self, table: Table) -> dict[str, torch.Tensor]:
        return padded(self.rows(table), self.most, self.padding)

    def rows(self, table: Table) -> list[Row]:
        wanted = (IDS, *(TOKEN_COLUMNS if self.generates else TOKEN_COLUMNS[:2]))
        columns = {
            name: lists_in(table, name) for name in wanted if name == IDS or name in table.names
        }
        rows = []
        for place, cells in enumerate(zip(*columns.values(), strict=True)):
            row = {IDS: cells[0], MASK: [1] * len(cells[0])} | dict(
                zip(columns, cells, strict=True)
            )
            if len(set(map(len, cells))) > 1 or not any(row[MASK]):
                raise InputError(
                    f"Record {place} of {table.where} (counting from 0) has no tokens, or lists "
                    "of different lengths.",
                    f"Give each token one entry in each of {', '.join(columns)}.",
                )
            if self.generates:
                masks = [row[MASK], *(row.pop(name) for name in _LOSS_MASKS if name in row)]
                each = zip(row.get("labels", row[IDS]), *masks, strict=True)
                row["labels"] = [label if all(counts) else IGNORED for label, *counts in each]
            length = min(int(np.flatnonzero(row[MASK])[-1]) + 1, self.most)
            rows.append({name: values[:length] for name, values in row.items()})
        return rows


def padded(rows: Sequence[Row], width: int, padding: int) -> dict[str, torch.Tensor]:
    require_bytes(len(rows) * width * 3 * 8, f"{len(rows):,} texts of {width:,} tokens")
    blanks = {IDS: padding, "labels": IGNORED}
    arrays = {name: np.full((len(rows), width), blanks.get(name, 0)) for name in rows[0]}
    for place, row in enumerate(rows):
        for name, values in row.items():
            arrays[name][place, : len(values)] = values
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def lists_in(table: Table, name: str) -> list[list[int]]:
    cells = table.filled(name)
    kind = cells.type.value_type if is_array(cells.type) else pa.null()
    rows: list[list[int]] = cells.to_pylist()
    if not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)) or any(None in r for r in rows):
        remedy = "Give each record a list of whole numbers, in JSON Lines or Parquet."
        raise table.fault(name, f"holds {cells.type}, or has gaps", remedy)
    return rows
