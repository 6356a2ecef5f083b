"""The rows of an embedding that each record reads."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import IGNORED, MASK, Records, lengths_of
from cia_cli.signals.outputs import batches, in_order
from cia_cli.tasks.catalogue import task_of

NO_ROW = -1


class _ReachedError(Exception):
    """Ends a forward pass at the table."""


@torch.no_grad()
def rows_read(network: nn.Module, table: str, records: Records, runtime: Runtime) -> Tensor:
    """Records x positions. A position that gives its row no gradient has NO_ROW."""
    layer: Any = network.get_submodule(table.rpartition(".")[0])
    task, seen, parts = task_of(network), list[Tensor](), []

    def note(_: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        seen.append([*given, *named.values()][0])
        raise _ReachedError

    with layer.register_forward_pre_hook(note, with_kwargs=True):
        for places, batch in batches(records, runtime.batch_size, runtime):
            with suppress(_ReachedError):
                task.forward(network, batch)
            rows = _by_record(seen.pop() if seen else None, batch)
            rows = rows.where(
                rows != (NO_ROW if layer.padding_idx is None else layer.padding_idx), NO_ROW
            )
            positions = torch.arange(rows.shape[1], device=rows.device)
            if task.form.generates:
                # The last token that is learnt is only predicted, and so is never read.
                rows = rows.where(
                    positions < lengths_of(batch.labels != IGNORED)[:, None] - 1, NO_ROW
                )
            elif MASK in batch.fields and (mask := batch.fields[MASK]).shape[1:] >= rows.shape[1:]:
                rows = rows.where(mask[:, : rows.shape[1]] != 0, NO_ROW)
            parts.append((places, rows.cpu()))
    width = max(rows.shape[1] for _, rows in parts)
    pad = nn.functional.pad
    return in_order(
        [(at, pad(rows, (0, width - rows.shape[1]), value=NO_ROW)) for at, rows in parts]
    )


def _by_record(rows: Tensor | None, batch: Records) -> Tensor:
    """None are known if the records' rows are laid end to end, as for an EmbeddingBag."""
    if rows is not None and rows.ndim == 2 and rows.T.equal(batch.stored.to(rows.dtype)):
        return rows.T.long()
    if rows is None or len(rows) != len(batch):
        return torch.full((len(batch), 1), NO_ROW, device=batch.labels.device)
    return rows.reshape(len(batch), -1).long()
