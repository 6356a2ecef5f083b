"""Gives BatchNorm the statistics that the clients trained with.

A client normalises by its batch, and the running statistics lag far behind that. A batch of
candidates would make one's score depend on the others, so a fixed batch of own records stands in.
"""

from collections.abc import Iterable

import torch
from torch import nn

from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.tasks.catalogue import task_of


@torch.no_grad()
def fix_statistics(network: nn.Module, batch: Records, later: Iterable[Weights]) -> None:
    """Takes them from the `batch`, in each layer that is not frozen in all the `later` models."""
    kind = nn.modules.batchnorm._BatchNorm
    layers = {name: each for name, each in network.named_modules() if isinstance(each, kind)}
    # Statistics that still have their first values stay at the clients, or are not kept at all.
    frozen = {
        f"{name}.running_mean": mean.cpu()
        for name, layer in layers.items()
        if (mean := layer.running_mean) is not None and mean.any()
    }
    for model in later if frozen else ():
        frozen = {n: mean for n, mean in frozen.items() if torch.allclose(mean, model[n].to(mean))}
        if not frozen:
            break
    live = [layer for name, layer in layers.items() if f"{name}.running_mean" not in frozen]
    for layer in live:
        layer.running_mean = torch.zeros(layer.num_features, device=batch.labels.device)
        layer.running_var = torch.ones_like(layer.running_mean)
        layer.track_running_stats, layer.momentum = True, 1.0
        layer.train()
    if live:
        task_of(network).forward(network, batch)
        network.eval()
