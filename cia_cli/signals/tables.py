"""The rows of an embedding that each record reads."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import IGNORED, MASK, Records, lengths_of
from cia_cli.signals.batches import in_order
from cia_cli.signals.outputs import in_batches
from cia_cli.tasks.catalogue import task_of

NO_ROW = -1


class _ReachedError(Exception):
    """Ends a forward pass at the table."""


def untied(network: nn.Module, table: str | None) -> str | None:
    """That `table`, unless a layer of another kind shares it."""
    tensor = table and network.get_parameter(table)
    sharing = (
        m for m in network.modules() if any(t is tensor for t in m.parameters(recurse=False))
    )
    return table if all(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in sharing) else None


@torch.no_grad()
def rows_read(network: nn.Module, table: str, records: Records, runtime: Runtime) -> Tensor:
    """Records x positions. A position that gives its row no gradient has NO_ROW."""
    layer: Any = network.get_submodule(table.rpartition(".")[0])
    task, seen = task_of(network), list[Tensor]()
    # These tasks hand a record's tokens to the model in several parts, or several times.
    in_parts = task.form.encodes_prompt or task.form.fills_gaps
    tables = (each for each in network.modules() if isinstance(each, nn.Embedding))
    layers = [each for each in tables if each.weight is layer.weight] if in_parts else [layer]

    def note(_: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        seen.append([*given, *named.values()][0])
        if not in_parts:
            raise _ReachedError

    def read(batch: Records) -> Tensor:
        seen.clear()
        with ExitStack() as hooks, suppress(_ReachedError):
            for each in layers:
                hooks.enter_context(each.register_forward_pre_hook(note, with_kwargs=True))
            task.forward(network, batch)
        rows = _among(seen, batch) if in_parts else _by_record(next(iter(seen), None), batch)
        if layer.padding_idx is not None:
            rows = rows.where(rows != layer.padding_idx, NO_ROW)
        positions = torch.arange(rows.shape[1], device=rows.device)
        if task.form.generates and not task.form.fills_gaps:
            # The last token that is learnt is only predicted, and so is never read.
            rows = rows.where(positions < lengths_of(batch.labels != IGNORED)[:, None] - 1, NO_ROW)
        elif MASK in batch.fields and (mask := batch.fields[MASK]).shape[1:] >= rows.shape[1:]:
            rows = rows.where(mask[:, : rows.shape[1]] != 0, NO_ROW)
        return rows.cpu()

    parts = list(in_batches(network, records, runtime, read))
    width = max(rows.shape[1] for _, rows in parts)
    pad = nn.functional.pad
    return in_order(
        [(at, pad(rows, (0, width - rows.shape[1]), value=NO_ROW)) for at, rows in parts]
    )


def _among(seen: list[Tensor], batch: Records) -> Tensor:
    """A record's own tokens, if the table met them. A decoder may have a table of its own."""
    met = torch.cat([each.reshape(len(batch), -1) for each in seen] or [batch.stored[:, :0]], dim=1)
    return batch.stored.where(torch.stack(list(map(torch.isin, batch.stored, met))), NO_ROW)


def _by_record(rows: Tensor | None, batch: Records) -> Tensor:
    """None are known if the records' rows are laid end to end, as for an EmbeddingBag."""
    if rows is not None and rows.ndim == 2 and rows.T.equal(batch.stored.to(rows.dtype)):
        return rows.T.long()
    if rows is None or len(rows) != len(batch):
        return torch.full((len(batch), 1), NO_ROW, device=batch.labels.device)
    return rows.reshape(len(batch), -1).long()
