"""A model's outputs, and what follows from them without loss of precision."""

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records


@torch.no_grad()
def logits(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x classes, in float64 on the CPU."""
    batches = records.batches(runtime.batch_size)
    return torch.cat([network(batch.to(runtime.device).inputs) for batch in batches]).cpu().double()


def margins(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """log p(label) - log(1 - p(label)). It falls as the loss rises, and never rounds to a tie."""
    column = labels.unsqueeze(1)
    others = logits.scatter(1, column, -torch.inf).logsumexp(dim=1)
    return logits.gather(1, column).squeeze(1) - others


def losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The cross-entropy, in a form that keeps its digits when it is tiny."""
    return -nn.functional.logsigmoid(margins(logits, labels))


def loss_gradients(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The gradient of each record's loss at its logits: softmax minus the one-hot label."""
    column = labels.unsqueeze(1)
    others = logits.softmax(dim=1).scatter(1, column, 0)
    # p(label) - 1 would round to 0 on the records that the model knows best.
    return others.scatter(1, column, -others.sum(dim=1, keepdim=True))
