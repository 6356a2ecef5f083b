"""Every path of `train_many` against the plain one."""

import gc
import os
import random
import signal
from dataclasses import replace

import pytest
import torch
from torch import nn

from cia_cli import CiaError
from cia_cli.base.references import named_by_user
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.records import Records
from cia_cli.models.architecture import choose_architecture, initial_weights
from cia_cli.schema.profile import TrainingOptions
from cia_cli.training import stacked, trainer
from cia_cli.training.defences import Safeguard
from cia_cli.training.recipe import Job
from cia_cli.training.stacked import train_stacked
from cia_cli.training.trainer import train_one
from cia_plugins.defences import SparseOptions, WeightDecayOptions
from cia_plugins.defences.compression import TopK
from cia_plugins.defences.regularisation import WeightDecay
from tests.samples import CPU, random_records
from tests.user_models import reference

OPTIONS = TrainingOptions(batch_size=8, learning_rate=0.02, momentum=0.9)


class Centred(nn.Linear):
    """It mixes records, with no BatchNorm to show it."""

    def __init__(self):
        super().__init__(24, 4)

    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(dim=0))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(24, 4)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, inputs):
        self.steps += self.training
        return super().forward(inputs)


class Skipping(nn.Linear):
    """It draws from a generator that `vmap` does not watch."""

    def __init__(self):
        super().__init__(24, 4)

    def forward(self, inputs):
        return super().forward(inputs * (random.random() > 0.01))


class WithPaddingRow(nn.Embedding):
    """Its padding is too rare to be among the first records."""

    def __init__(self):
        super().__init__(2, 4, padding_idx=0)

    def forward(self, inputs):
        return super().forward((inputs[:, 0] < 0.9).long())


def runtime(**options):
    return replace(CPU, options=RuntimeOptions(**options))


def setting(name, **changes):
    """Ragged: the sizes and the numbers of epochs differ."""
    shape = (1, 8, 8) if name in ("cnn", "face-cnn", "WithStatistics", "on_digits") else (24,)
    named = f"{__file__}:{name}" if name in globals() else reference(name)
    model = name if name in ("cnn", "face-cnn", "mlp") else named_by_user(named)
    architecture, jobs = choose_architecture(model, shape, 4), []
    for seed, (size, epochs) in enumerate([(3, 2), (16, 3), (29, 2), (42, 1)]):
        records = random_records(size, (1, 8, 8), seed=seed)
        if len(shape) == 1:
            records = Records(records.inputs.flatten(1)[:, :24], records.labels)
        start = initial_weights(architecture, seed, CPU)
        jobs.append(replace(Job(start, records, OPTIONS, epochs, seed), **changes))
    return architecture, jobs


def plainly(architecture, jobs):
    with CPU.as_a_worker():
        return [train_one(architecture, job, CPU) for job in jobs]


def assert_alike(models, expected, jobs, share):
    for model, plain, job in zip(models, expected, jobs, strict=True):
        error, step = (
            sum((m[n] - plain[n]).square().sum() for n in plain) for m in (model, job.start)
        )
        assert error <= share**2 * step


@pytest.mark.parametrize("name", ["cnn", "face-cnn", "mlp", "TiedAndFrozen"])
def test_stacked_models_equal_plain_ones(name):
    architecture, jobs = setting(name)
    assert_alike(train_stacked(architecture, jobs, CPU), plainly(architecture, jobs), jobs, 1e-3)


@pytest.mark.parametrize(
    "recipe",
    [
        {"optimiser": "adam", "learning_rate": 0.003, "weight_decay": 0.1},
        {"optimiser": "adamw", "learning_rate": 0.003, "weight_decay": 2},
        {"weight_decay": 0.1, "proximal": 0.5},
    ],
)
def test_stacked_models_follow_the_recipe_and_leave_unused_layers_alone(recipe):
    # A defence that acts only on the update is no obstacle.
    changes = {"options": OPTIONS.model_copy(update=recipe), "safeguards": (TopK(SparseOptions()),)}
    architecture, jobs = setting("TiedAndFrozen", **changes)
    models = train_stacked(architecture, jobs, CPU)
    assert_alike(models, plainly(architecture, jobs), jobs, 1e-3)
    assert torch.equal(models[0]["idle.weight"], jobs[0].start["idle.weight"])


def test_stacked_models_see_the_views_that_plain_ones_do():
    options = OPTIONS.model_copy(update={"augment": "crop-flip"})
    architecture, jobs = setting("on_digits", options=options, stop_at_loss=0.5)
    assert_alike(train_stacked(architecture, jobs, CPU), plainly(architecture, jobs), jobs, 1e-3)


def test_a_neighbour_that_diverges_spoils_no_other_model():
    architecture, jobs = setting("narrow")
    jobs[1] = replace(jobs[1], start={n: each * torch.nan for n, each in jobs[1].start.items()})
    models = train_stacked(architecture, jobs, CPU)
    del jobs[1], models[1]
    assert_alike(models, plainly(architecture, jobs), jobs, 1e-3)


def test_running_out_of_memory_halves_the_stack(monkeypatch):
    widths, trained = [], stacked._Stack.trained

    def only_two_fit(stack):
        widths.append(len(stack.tensors["0.bias"]))
        if widths[-1] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return trained(stack)

    monkeypatch.setattr(stacked._Stack, "trained", only_two_fit)
    monkeypatch.setattr(gc, "collect", lambda: None)
    architecture, jobs = setting("narrow")
    assert_alike(train_stacked(architecture, jobs, CPU), plainly(architecture, jobs), jobs, 1e-3)
    assert widths == [4, 2, 2]


def test_stacked_models_stop_where_plain_ones_do():
    architecture, jobs = setting("mlp", stop_at_loss=1.0, epochs=30)
    expected = plainly(architecture, jobs)
    assert_alike(train_stacked(architecture, jobs, CPU), expected, jobs, 1e-3)
    unstopped = plainly(architecture, [replace(jobs[1], stop_at_loss=None)])
    assert not torch.equal(unstopped[0]["output.bias"], expected[1]["output.bias"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("WithStatistics", {}),
        ("with_dropout", {}),
        ("mlp", {"safeguards": (WeightDecay(WeightDecayOptions()),)}),
        *((name, {}) for name in ("Centred", "Counting", "Skipping", "WithPaddingRow")),
    ],
)
def test_what_cannot_be_stacked_takes_the_plain_path(name, changes):
    architecture, jobs = setting(name, **changes)
    assert train_stacked(architecture, jobs, CPU) is None
    models = list(trainer.train_many(architecture, jobs, runtime(trainer="stacked", stack=3)))
    torch.testing.assert_close(models, plainly(architecture, jobs), rtol=0, atol=0)


@pytest.mark.parametrize("path", ["plain", "stacked"])
def test_bfloat16_stays_near_float32(path):
    architecture, jobs = setting("mlp")
    models = list(trainer.train_many(architecture, jobs, runtime(trainer=path, bfloat16=True)))
    expected = plainly(architecture, jobs)
    assert_alike(models, expected, jobs, 0.2)
    with pytest.raises(AssertionError):
        assert_alike(models, expected, jobs, 1e-4)


class Signs(Safeguard):
    def prepare(self, network):
        os.close(os.open(f"worker-{os.getpid()}", os.O_CREAT))


@pytest.mark.parametrize("name", ["cnn", "with_dropout"])
def test_workers_give_the_same_weights_bit_for_bit(monkeypatch, tmp_path, name):
    monkeypatch.setattr(trainer, "_WORTH_A_FORK", 0)
    architecture, jobs = setting(name, safeguards=(Signs(),))
    models = list(trainer.train_many(architecture, jobs, runtime(workers=2)))
    signed = {each.name for each in tmp_path.glob("worker-*")}
    assert signed
    assert f"worker-{os.getpid()}" not in signed
    torch.testing.assert_close(models, plainly(architecture, jobs), rtol=0, atol=0)


class Dies(Safeguard):
    def prepare(self, network):
        os.kill(os.getpid(), signal.SIGKILL)


def test_worker_that_dies_is_a_message(monkeypatch):
    monkeypatch.setattr(trainer, "_WORTH_A_FORK", 0)
    architecture, jobs = setting("mlp")
    jobs[2] = replace(jobs[2], safeguards=(Dies(),))
    with pytest.raises(CiaError, match="worker process died"):
        list(trainer.train_many(architecture, jobs, runtime(workers=2)))
