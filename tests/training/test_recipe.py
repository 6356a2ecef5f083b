"""Each part of a recipe, against the loop that a user would write."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn

from cia_cli import attack_embedding, train
from cia_cli.base.settings import RuntimeOptions
from cia_cli.core.records import Records
from cia_cli.models.architecture import build, choose_architecture, initial_weights
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import TrainingOptions, load_profile, training_settings
from cia_cli.training.recipe import Job, Recipe
from cia_cli.training.trainer import train_many
from tests.samples import CPU, QUICK, flags, random_records, snapshot

SHAPE = (3, 8, 8)
ARCHITECTURE = choose_architecture("mlp", SHAPE, 4)
START = initial_weights(ARCHITECTURE, 0, CPU)
RECORDS = random_records(20, SHAPE)
NOISY = """
import random
import numpy as np
import torch

def jitter(record):
    return record + 0.1 * (torch.randn(record.shape) + random.random() + np.random.rand())

def shorter(record):
    return record[1:]
"""
EVERYTHING = {
    "training.optimiser": "adamw",
    "training.learning_rate": 0.002,
    "training.schedule": "cosine",
    "training.proximal": 0.1,
    "training.augment": "noisy.py:jitter",
    "training.train_only": ["dense2", "out*"],
}


@pytest.fixture(autouse=True)
def _users_code(_temporary_home):
    Path("noisy.py").write_text(NOISY)


@pytest.mark.parametrize(
    ("options", "optimiser"),
    [
        ({"optimiser": "adam"}, torch.optim.Adam),
        ({"optimiser": "adamw"}, torch.optim.AdamW),
        ({"optimiser": "adamw", "weight_decay": 2}, partial(torch.optim.AdamW, weight_decay=2)),
        ({"proximal": 30}, partial(torch.optim.SGD, momentum=0.9)),
    ],
    ids=["adam", "adamw", "adamw with decay", "fedprox"],
)
@pytest.mark.parametrize("trainer", ["plain", "stacked"])
def test_a_client_trains_as_the_obvious_loop_does(options, optimiser, trainer):
    job = Job(START, RECORDS, TrainingOptions(batch_size=8, learning_rate=0.003, **options), 2, 0)
    network = build(ARCHITECTURE, START, CPU)
    steps = optimiser(network.parameters(), lr=0.003)
    for rows in (rows for epoch in range(2) for rows in job.order(epoch).split(8)):
        loss = nn.functional.cross_entropy(network(RECORDS[rows].inputs), RECORDS[rows].labels)
        distance = sum((p - START[name]).square().sum() for name, p in network.named_parameters())
        steps.zero_grad()
        (loss + options.get("proximal", 0) / 2 * distance).backward()
        steps.step()
    (model,) = train_many(
        ARCHITECTURE, [job], replace(CPU, options=RuntimeOptions(trainer=trainer))
    )
    for name, expected in network.state_dict().items():
        assert (model[name] - expected).norm() < 1e-3 * (expected - START[name]).norm()


def test_the_cosine_schedule_is_torchs_stepped_once_a_round():
    recipe = Recipe(TrainingOptions(schedule="cosine", learning_rate=0.3), rounds=7)
    steps = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(steps, 7)
    for number in range(1, 8):
        assert recipe.in_round(number).learning_rate == pytest.approx(schedule.get_last_lr()[0])
        steps.step()
        schedule.step()


@pytest.mark.parametrize("protocol", ["fedavg", "sgd"])
def test_the_schedule_shortens_the_later_rounds_steps(data, protocol):
    def last_step(schedule):
        settings = {"federation.protocol": protocol, "training.schedule": schedule}
        settings |= {"data.source": str(data), "federation.rounds": 4, "training.momentum": 0}
        last = Run.open(Path(train(settings=settings).run)).rounds()[-1]
        return float((last.result()["dense2.weight"] - last.start()["dense2.weight"]).norm())

    assert last_step("cosine") / last_step("constant") == pytest.approx(0.146, rel=0.25)


@pytest.mark.slow
def test_a_participant_allows_for_the_schedule():
    settings = {"training.schedule": "cosine", "federation.rounds": 12}
    found = attack_embedding(settings=settings).embedding
    constant = attack_embedding(settings={"federation.rounds": 12}).embedding
    assert found.precision.value == pytest.approx(constant.precision.value, abs=0.02)


@pytest.mark.parametrize(("name", "reach"), [("flip", 0), ("crop-flip", 2)])
def test_each_record_gets_its_own_flip_and_shift(name, reach):
    picture = random_records(1, (3, 16, 16)).stored[0]
    padded = nn.functional.pad(picture, [reach] * 4)
    crops = [padded[:, r : r + 16, c : c + 16] for r, c in product(range(2 * reach + 1), repeat=2)]
    possible = {view.numpy().tobytes() for crop in crops for view in (crop, crop.flip(2))}
    batch = Records(picture.expand(600, -1, -1, -1), torch.zeros(600).long())
    with CPU.seeded(0):
        views = Recipe(TrainingOptions(augment=name)).augmented(batch).stored
    assert {view.numpy().tobytes() for view in views} == possible


@pytest.mark.parametrize("protocol", ["fedavg", "sgd"])
def test_augmentation_reaches_the_training_and_frozen_parts_stay(protocol):
    def trained(augment):
        settings = {"federation.protocol": protocol, "federation.rounds": 2, "model.name": "mlp"}
        settings |= {"training.augment": augment, "training.train_only": "output"}
        rounds = Run.open(Path(train(settings=settings).run)).rounds()
        return rounds[0].start(), rounds[-1].result()

    (start, plain), (_, flipped) = trained("none"), trained("flip")
    moved = {name for name in start if not torch.equal(start[name], flipped[name])}
    assert moved == {"output.weight", "output.bias"}
    assert not torch.equal(plain["output.weight"], flipped["output.weight"])


def test_a_seed_gives_one_run_when_resumed_and_with_any_number_of_workers(data, monkeypatch):
    monkeypatch.setattr("cia_cli.training.trainer._WORTH_A_FORK", 0)
    settings = QUICK | EVERYTHING | {"data.source": str(data)}
    train(settings=settings | {"runtime.workers": 1}, out="one")
    train(settings=settings | {"runtime.workers": 3}, out="three")
    whole = snapshot(Path("one"), "rounds/*/*")
    assert snapshot(Path("three"), "rounds/*/*") == whole
    shutil.rmtree("three/rounds/0002")
    train(out="three", resume=True, trust=True)
    assert snapshot(Path("three"), "rounds/*/*") == whole


def test_a_stored_augmentation_is_not_imported_until_it_is_named_again(cia, data):
    cia.ok("fl", "train", "--data", data, *flags(QUICK | EVERYTHING))
    attack = ("attack", "mia", "--method", "lira", "--set", "shadows.count=2")
    assert "training.augment" in cia.refusal(*attack)
    cia.ok(*attack, "--set", "training.augment=noisy.py:jitter")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"training.augment": "flip"}, "is for pictures"),
        ({"training.augment": "mixup"}, "none, flip, crop-flip or path.py:name"),
        ({"training.augment": "noisy.py:shorter"}, "it made torch.float32 (23,)"),
        ({"training.train_only": "head"}, "dense1, dense2, output"),
        ({"training.optimiser": "adam", "federation.protocol": "sgd"}, "--protocol fedavg"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_any_training(cia, data, settings, words):
    assert words in cia.refusal("fl", "train", "--data", data, *flags(settings))
    assert not Path("runs").exists()


def test_defaults_leave_the_names_of_sweeps_runs_alone():
    said = {"task": "classification", "training.optimiser": "sgd", "training.train_only": []}
    assert training_settings(load_profile("digits", said)) == training_settings(
        load_profile("digits", {})
    )
    assert "training.optimiser" in training_settings(
        load_profile("digits", {"training.optimiser": "adam"})
    )
