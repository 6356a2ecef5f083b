"""A model's outputs on many records."""

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.tasks.catalogue import task_of


@torch.no_grad()
def logits(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x outputs, in float64 on the CPU."""
    task, batches = task_of(network), records.batches(runtime.batch_size)
    return torch.cat([task.forward(network, b.to(runtime.device)) for b in batches]).cpu().double()


def mean_loss(network: nn.Module, records: Records, runtime: Runtime) -> float:
    losses = task_of(network).precise_losses(logits(network, records, runtime), records.labels)
    return float(losses.mean())
