"""How well a model does its own task."""

import math

import torch

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.signals import outputs
from cia_cli.stats.intervals import proportion


def measure_fit(
    architecture: Architecture, model: Weights, train: Records, test: Records, runtime: Runtime
) -> Metrics | None:
    """None if the loss is not finite."""
    network = build(architecture, model, runtime)
    train_logits, test_logits = (outputs.logits(network, r, runtime) for r in (train, test))
    loss = float(outputs.losses(train_logits, train.labels).mean())
    if not math.isfinite(loss):
        return None
    return Metrics(
        loss=loss,
        train_accuracy=accuracy(train_logits, train),
        test_accuracy=accuracy(test_logits, test),
    )


def accuracy(logits: torch.Tensor, records: Records) -> Figure:
    return proportion(int((logits.argmax(dim=1) == records.labels).sum()), len(records))
