"""A model's outputs on many records, batch by batch, and how well they do the model's task."""

import math
from collections.abc import Iterator

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import MASK, Records, Rows, lengths_of
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.tasks.catalogue import task_of

# A token's logits, their softmax and their gradient take up to 2 MB.
_TOKENS_ON_CPU, _TOKENS_ON_GPU = 512, 4096


def batches(records: Records, size: int, runtime: Runtime) -> Iterator[tuple[Rows, Records]]:
    """At most `size` at a time, each with its rows, and on the runtime's device.

    Texts go by length, so that little of a batch is padding.
    """
    mask, first = records.fields.get(MASK), 0
    lengths = lengths_of(mask) if mask is not None and mask.ndim == 2 else None
    order = None if lengths is None else lengths.argsort(descending=True, stable=True)
    tokens = _TOKENS_ON_GPU if runtime.accelerated else _TOKENS_ON_CPU
    while first < len(records):
        rows: Rows = slice(first, first + size)
        if lengths is not None and order is not None:
            rows = order[rows][: max(tokens // int(lengths[order[first]].clamp_min(1)), 1)]
        yield rows, (batch := records[rows]).to(runtime.device)
        first += len(batch)


def in_order(parts: list[tuple[Rows, torch.Tensor]]) -> torch.Tensor:
    """Joins the values of those batches, in the order of the records."""
    joined = torch.empty_like(torch.cat([values for _, values in parts]))
    for rows, values in parts:
        joined[rows] = values
    return joined


@torch.no_grad()
def logits(network: nn.Module, records: Records, runtime: Runtime) -> torch.Tensor:
    """Records x outputs, in float64 on the CPU."""
    task, each = task_of(network), batches(records, runtime.largest_batch, runtime)
    return in_order([(rows, task.forward(network, batch).cpu()) for rows, batch in each]).double()


def mean_loss(network: nn.Module, records: Records, runtime: Runtime) -> float:
    losses = task_of(network).precise_losses(logits(network, records, runtime), records.labels)
    return float(losses.mean())


def measure_fit(
    architecture: Architecture, model: Weights, train: Records, test: Records, runtime: Runtime
) -> Metrics | None:
    """None if the loss is not finite."""
    network = build(architecture, model, runtime)
    train_logits, test_logits = (logits(network, r, runtime) for r in (train, test))
    task = task_of(network)
    loss = float(task.precise_losses(train_logits, train.labels).mean())
    if not math.isfinite(loss):
        return None
    return Metrics(
        loss=loss,
        train_accuracy=task.measure(train_logits, train.labels),
        test_accuracy=task.measure(test_logits, test.labels),
    )
