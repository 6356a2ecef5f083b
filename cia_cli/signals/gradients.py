"""The size of each record's loss gradient."""

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.signals.factors import Pass, batch_size_for
from cia_cli.signals.layers import layers_of


def gradient_norms(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x layers: the L2 norm of each record's loss gradient, weight and bias together."""
    norms, trained = [], layers_of(network)
    for batch in records.batches(batch_size_for(trained, runtime.batch_size)):
        layers, scale = Pass(network, trained, batch.to(runtime.device)).gradients()
        squares = torch.stack([layer.squared_norms() for layer in layers.values()], dim=1)
        norms.append(squares.cpu().double().sqrt() * scale[:, None])
    return torch.cat(norms)


def losses_and_norms(network: nn.Module, batch: Records) -> tuple[torch.Tensor, torch.Tensor]:
    """For each record of the `batch`, the `network`'s loss and the L2 norm of its gradient.

    The losses can still be differentiated.
    """
    forward = Pass(network, layers_of(network), batch)
    layers, scale = forward.gradients()
    squares = torch.stack([layer.squared_norms() for layer in layers.values()]).sum(dim=0)
    losses = forward.task.losses(forward.logits, batch.labels)
    return losses, squares.sqrt() * scale.to(squares)
