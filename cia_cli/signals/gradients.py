"""The size of each record's loss gradient."""

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.signals.backward import Pass, batch_size_for, probe, trained_tensors
from cia_cli.signals.batching import batches, in_order


def gradient_norms(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x layers: the L2 norm of each record's loss gradient, weight and bias together."""
    norms, tensors = [], trained_tensors(network)
    layers: dict[str, list[str]] = {}
    for name in tensors:
        layers.setdefault(name.rpartition(".")[0], []).append(name)
    size = batch_size_for(probe(network, tensors, records, runtime), runtime.batch_size)
    for rows, batch in batches(records, size, runtime):
        forward = Pass(network, tensors, batch)
        squares = torch.stack([_squares(forward, names) for names in layers.values()], dim=1)
        norms.append((rows, squares.cpu().double().sqrt() * forward.scales[:, None]))
    return in_order(norms)


def losses_and_norms(network: nn.Module, batch: Records) -> tuple[torch.Tensor, torch.Tensor]:
    """For each record of the `batch`, the `network`'s loss and the L2 norm of its gradient.

    The losses can still be differentiated.
    """
    tensors = trained_tensors(network)
    forward = Pass(network, tensors, batch)
    squares = _squares(forward, list(tensors))
    losses = forward.task.losses(forward.outputs, batch.labels)
    return losses, squares.sqrt() * forward.scales.to(squares)


def _squares(forward: Pass, names: list[str]) -> torch.Tensor:
    return torch.stack([forward.squared_norms(name) for name in names]).sum(dim=0)
