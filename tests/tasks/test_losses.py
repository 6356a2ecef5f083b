"""Each task's figures, against torch's and scikit-learn's."""

import math
from itertools import product

import pytest
import torch
from sklearn import metrics
from torch.nn import functional

from cia_cli.base.errors import InputError
from cia_cli.core.records import Records
from cia_cli.models.architecture import build, initial_weights
from cia_cli.schema.manifest import Architecture
from cia_cli.signals.gradients import losses_and_norms
from cia_cli.tasks.catalogue import task_named
from cia_cli.tasks.plain import Regression
from tests.samples import CPU

GENERATOR = torch.Generator().manual_seed(0)
OUTPUTS = torch.randn(60, 4, generator=GENERATOR, dtype=torch.float64)
FLAGS = (torch.rand(60, 4, generator=GENERATOR) < torch.tensor([0.8, 0.6, 0.2, 0.1])).float()
CASES = {
    "classification": (
        torch.randint(4, (60,), generator=GENERATOR),
        functional.cross_entropy,
        lambda labels, outputs: metrics.accuracy_score(labels, outputs.argmax(dim=1)),
    ),
    "multi-label": (
        FLAGS,
        functional.binary_cross_entropy_with_logits,
        lambda labels, outputs: metrics.f1_score(labels, outputs > 0, average="micro"),
    ),
    "regression": (
        (OUTPUTS + torch.randn(60, 4, generator=GENERATOR)).float(),
        functional.mse_loss,
        metrics.r2_score,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_losses_gradients_margins_and_quality(name):
    task, (labels, loss, quality) = task_named(name), CASES[name]
    outputs = OUTPUTS.clone().requires_grad_()
    exact = labels.double() if labels.is_floating_point() else labels
    each = torch.stack([loss(outputs[n : n + 1], exact[n : n + 1]) for n in range(60)])
    assert torch.allclose(task.precise_losses(OUTPUTS, labels), each)
    assert torch.allclose(
        task.loss_gradients(OUTPUTS, labels), *torch.autograd.grad(each.sum(), outputs)
    )
    assert task.margins(OUTPUTS, labels).argsort().tolist() == (-each).argsort().tolist()
    figure = task.measure(OUTPUTS, labels)
    assert figure.low < figure.value == pytest.approx(quality(labels, OUTPUTS)) != figure.high


def test_margins_keep_apart_the_records_that_a_model_knows_best():
    outputs = torch.tensor([[50.0, -50], [60, -60], [-50, 50], [-60, 60]], dtype=torch.float64)
    margins = task_named("multi-label").margins(outputs, torch.tensor([[1.0, 0]] * 4))
    assert margins.tolist() == pytest.approx([50 - math.log(2), 60 - math.log(2), -100, -120])


def test_the_multi_label_baseline_is_the_best_constant_answer():
    answers = (torch.tensor(each).expand(60, -1) for each in product([0, 1], repeat=4))
    best = max(metrics.f1_score(FLAGS, each, average="micro") for each in answers)
    assert task_named("multi-label").baseline(FLAGS) == pytest.approx(best)


def test_a_records_group_depends_on_the_reference_alone():
    among = torch.arange(100.0)[:, None]
    numbers = torch.tensor([[3.0], [30], [60], [500]])
    assert task_named("regression").groups(numbers, among).tolist() == [0, 1, 2, 3]
    flags = torch.tensor([[1.0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    assert task_named("multi-label").groups(flags, FLAGS).tolist() == [2, 0, 4]


def test_a_loss_below_zero_is_refused():
    class Shifted(Regression):
        def losses(self, outputs, labels):
            return super().losses(outputs, labels) - 1

    with pytest.raises(InputError, match="below 0"):
        Shifted().margins(OUTPUTS, OUTPUTS)


@pytest.mark.parametrize("name", ["multi-label", "regression"])
def test_gradient_norms_are_those_of_the_tasks_loss(name):
    task, (labels, loss, _) = task_named(name), CASES[name]
    architecture = Architecture(
        name="mlp", input_shape=(4,), classes=4, task=name, labels=task.labels
    )
    network = build(architecture, initial_weights(architecture, 0, CPU), CPU)
    records = Records(OUTPUTS.float(), labels)[:5]
    for record, norm in zip(records.batches(1), losses_and_norms(network, records)[1], strict=True):
        parts = torch.autograd.grad(
            loss(network(record.inputs), record.labels), network.parameters()
        )
        assert norm == pytest.approx(
            float(torch.cat([p.flatten() for p in parts]).norm()), rel=1e-4
        )
