"""How well a model does its own task."""

import math

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.signals import outputs
from cia_cli.tasks.catalogue import task_of


def measure_fit(
    architecture: Architecture, model: Weights, train: Records, test: Records, runtime: Runtime
) -> Metrics | None:
    """None if the loss is not finite."""
    network = build(architecture, model, runtime)
    train_logits, test_logits = (outputs.logits(network, r, runtime) for r in (train, test))
    task = task_of(network)
    loss = float(task.precise_losses(train_logits, train.labels).mean())
    if not math.isfinite(loss):
        return None
    return Metrics(
        loss=loss,
        train_accuracy=task.measure(train_logits, train.labels),
        test_accuracy=task.measure(test_logits, test.labels),
    )
