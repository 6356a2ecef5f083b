"""How closely each record's loss gradient lines up with each update.

Records and updates are both taken `runtime.batch_size` at a time, or fewer for a large model.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from cia_cli.base.errors import NotApplicableError
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader
from cia_cli.core.weights import Weights
from cia_cli.signals.factors import Outer, Pass, batch_size_for
from cia_cli.signals.layers import layers_of
from cia_cli.signals.whitening import Matrices, Metric, fit_metrics

_TINY = torch.finfo(torch.float32).tiny
_MOST_STACKED = 2**28
_PROBED = 3


def cosines(
    network: nn.Module,
    records: Records,
    runtime: Runtime,
    start: Weights,
    ends: Sequence[Loader],
    whiten: bool,
) -> torch.Tensor:
    """Records x ends. `network` has the weights `start`, and an update is `start` minus an end."""
    layers = layers_of(network)

    def updates(chunk: Sequence[Loader] = ends) -> Iterator[Matrices]:
        for end in (load() for load in chunk):
            changes = {n: layer.matrix(start) - layer.matrix(end) for n, layer in layers.items()}
            yield {name: change.to(runtime.device) for name, change in changes.items()}

    metrics: dict[str, Metric] = {}
    if whiten:
        factored = Pass(network, layers, records[:_PROBED].to(runtime.device)).factored
        layers = {name: each for name, each in factored.items() if type(each.module) is nn.Linear}
        if not layers:
            raise NotApplicableError(
                "Whitening needs a dense layer that takes one vector a record, and there is none.",
                "Use trajectory-plain.",
            )
        metrics = fit_metrics(updates)
        layers = {name: layers[name] for name in metrics}
    result = torch.zeros(len(records), len(ends))
    weights, size = (
        sum(each.size for each in layers.values()),
        batch_size_for(layers, runtime.batch_size),
    )
    width = max(min(runtime.batch_size, _MOST_STACKED // max(weights, 1)), 1)
    for first in range(0, len(ends) if layers else 0, width):
        columns = slice(first, first + width)
        stacks = _unit_stacks(updates(ends[columns]), len(ends[columns]), metrics)
        for rows, batch in zip(result.split(size), records.batches(size), strict=True):
            rows[:, columns] = _of_batch(
                Pass(network, layers, batch.to(runtime.device)), stacks, metrics
            )
        del stacks
    return result


def _unit_stacks(
    updates: Iterator[Matrices], count: int, metrics: Mapping[str, Metric]
) -> Matrices:
    """For each layer, updates x outputs x inputs. Over all layers, each update has length 1."""
    stacks: Matrices = {}
    for place, update in enumerate(updates):
        seen = {n: metrics[n].of_update(m) if metrics else m for n, m in update.items()}
        length = torch.stack([matrix.square().sum() for matrix in seen.values()]).sum().sqrt()
        for name, matrix in seen.items():
            if name not in stacks:
                stacks[name] = matrix.new_empty(count, *matrix.shape)
            stacks[name][place] = matrix / length.clamp_min(_TINY)
    return stacks


def _of_batch(forward: Pass, stacks: Matrices, metrics: Mapping[str, Metric]) -> torch.Tensor:
    gradients, _ = forward.gradients()
    for name, metric in metrics.items():
        dense = gradients[name]
        assert isinstance(dense, Outer)
        gradients[name] = metric.of_gradients(dense)
    products = torch.stack([each.products(stacks[name]) for name, each in gradients.items()])
    squares = torch.stack([each.squared_norms() for each in gradients.values()])
    return (products.sum(dim=0) / squares.sum(dim=0).sqrt().clamp_min(_TINY)[:, None]).cpu()
