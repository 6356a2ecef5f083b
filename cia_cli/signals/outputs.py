"""A model's outputs on many records."""

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.signals.batching import batches, in_order
from cia_cli.tasks.catalogue import task_of


@torch.no_grad()
def logits(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x outputs, in float64 on the CPU."""
    task, each = task_of(network), batches(records, runtime.batch_size, runtime)
    return in_order([(rows, task.forward(network, batch).cpu()) for rows, batch in each]).double()


def mean_loss(network: nn.Module, records: Records, runtime: Runtime) -> float:
    losses = task_of(network).precise_losses(logits(network, records, runtime), records.labels)
    return float(losses.mean())
