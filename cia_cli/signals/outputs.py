"""A model's outputs on many records, batch by batch, and how well they do the model's task."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from cia_cli.base.arrays import Ints
from cia_cli.base.runtime import WORTH_FAST_PRODUCTS, Runtime
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.schema.manifest import Metrics
from cia_cli.signals.batches import Footprint, at_full_length, in_order, widths_of
from cia_cli.tasks.catalogue import task_of

T = TypeVar("T")

_FOOTPRINTS: dict[object, Footprint] = {}


def in_batches(
    network: nn.Module, records: Records, runtime: Runtime, work: Callable[[Records], T]
) -> Iterator[tuple[Ints, T]]:
    """Rows of the `records`, with what a forward pass of that `work` makes of them."""
    entries, widths = sum(t.numel() for t in network.parameters()), widths_of(network, records)
    kind = type(network), entries, records.shape
    if (key := (*kind, type(task_of(network)), runtime.options.memory_gb)) not in _FOOTPRINTS:
        forward = partial(task_of(network).forward, network)
        _FOOTPRINTS[key] = Footprint.measured(
            forward, network, at_full_length(network, records), runtime
        )
    with runtime.fast_products(entries > WORTH_FAST_PRODUCTS):
        yield from _FOOTPRINTS[key].batches(
            widths, runtime, lambda rows: work(records[rows].to(runtime.device))
        )


@torch.no_grad()
def logits(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x outputs, in float64 on the CPU."""
    forward = partial(task_of(network).forward, network)
    parts = in_batches(network, records, runtime, lambda batch: forward(batch).cpu())
    return in_order(list(parts)).double()


def mean_loss(network: nn.Module, records: Records, runtime: Runtime) -> float:
    losses = task_of(network).precise_losses(logits(network, records, runtime), records.labels)
    return float(losses.mean())


def measure_fit(
    task: Task, outputs: Callable[[Records], torch.Tensor], train: Records, test: Records
) -> Metrics | None:
    """Of a model that gives those `outputs`. None if its loss is not finite."""
    own = outputs(train)
    if not math.isfinite(loss := float(task.precise_losses(own, train.labels).mean())):
        return None
    return Metrics(
        loss=loss,
        train_accuracy=task.measure(own, train.labels),
        test_accuracy=task.measure(outputs(test), test.labels),
    )
