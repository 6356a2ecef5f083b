"""`trajectory` finds the members whatever layers, optimiser or defence stand in between."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from cia_cli import attack_mia, audit, train
from cia_cli.base.progress import silent
from cia_cli.schema.profile import TrainingOptions
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.opening import open_case
from cia_cli.stats.intervals import auc
from cia_cli.training.recipe import Recipe
from tests.samples import noisy_table, save
from tests.user_models import wide

SETTINGS = {
    "split": {"members": 360, "test": 500},
    "federation": {"clients": 3, "rounds": 2, "partition": "iid"},
    "training": {"local_epochs": 3, "batch_size": 30, "learning_rate": 0.05},
}
OBSTACLES = {
    "adam": {"training.optimiser": "adam", "training.learning_rate": 0.02},
    "top-k": {"defence.top-k.keep": 0.03},
    "random-k": {"defence.random-k.keep": 0.1},
    "dropout": {"defence.dropout.rate": 0.6},
    "noise": {"defence.client-noise": {"clip": 1, "noise": 0.01}},
}


def convolutions():
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 4, 6)), nn.Conv2d(1, 256, (4, 6)), nn.ReLU()),
        *(nn.Conv2d(256, 4, 1), nn.Flatten()),
    )


def sequence():
    return nn.Sequential(nn.Unflatten(1, (1, 24)), *wide(), nn.Flatten())


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = wide()

    def forward(self, inputs):
        return (self.body(inputs) + self.body(inputs)) / 2


def normalised():
    return wide().insert(1, nn.BatchNorm1d(256))


def deep():
    return wide().insert(2, nn.Linear(256, 256)).insert(3, nn.ReLU())


def on_pictures():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))


def pooled_group_norm():
    layers = []
    for inputs, outputs, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(8, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def trained(model, source, **settings):
    named = {"model.name": f"{__file__}:{model}"}
    run = train(settings=SETTINGS | named | {"data.source": str(source)} | settings).run
    return open_case(run, None, named, silent)


def scores(case, records):
    return case.attack(installed().find(MembershipAttack, "trajectory"), records)


def strength(case, members=None):
    members = case.records("evaluate", member=True) if members is None else members
    found = scores(case, members + case.records("evaluate", member=False))
    return auc(found[: len(members)], found[len(members) :])


def undeclared(case):
    vars(case)["recipe"] = Recipe(TrainingOptions(), declared=False)
    return case


def first_metric_alone(case, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cia_plugins.updates.effort._ENOUGH", 0)
        return strength(case)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return save(noisy_table(1700), tmp_path_factory.mktemp("power") / "data.parquet")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("power") / "data.npz"
    np.savez(path, x=rng.normal(size=(1700, 1, 8, 8)).astype("f"), y=rng.integers(4, size=1700))
    return path


@pytest.fixture(scope="module")
def of_dense(table, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("power"))
        return strength(trained("wide", table)).value


@pytest.mark.parametrize("model", ["convolutions", "sequence", "Twice"])
def test_the_same_function_leaks_as_much_however_it_is_written(model, table, of_dense):
    assert strength(trained(model, table)).value >= max(0.9, of_dense - 0.03)


def test_batch_norm_hides_nothing_and_ties_no_score_to_other_candidates(table):
    case = trained("normalised", table)
    assert strength(case).value > 0.9
    assert strength(case, members=case.records("calibrate")).low < 0.5
    records = case.records("evaluate")
    among_all = scores(case, records)
    case = replace(case, run=replace(case.run, folder=case.run.folder / "no cache"))
    np.testing.assert_allclose(scores(case, records[:2]), among_all[:2], atol=1e-3)


@pytest.mark.parametrize("name", OBSTACLES)
def test_it_adapts_to_what_nobody_declared(name, table, monkeypatch):
    case = undeclared(trained("deep", table, **OBSTACLES[name]))
    assert strength(case).low > max(first_metric_alone(case, monkeypatch).value, 0.75)
    assert strength(case, members=case.records("calibrate")).low < 0.5


def test_it_adapts_to_rounded_updates(table, monkeypatch):
    def rounded(self, change):
        step = 16 * change.std()
        return (change / step + torch.rand_like(change)).floor() * step

    monkeypatch.setattr("cia_plugins.defences.compression.TopK.send", rounded)
    case = undeclared(trained("deep", table, **{"defence.top-k": {}}))
    assert strength(case).low > max(first_metric_alone(case, monkeypatch).value, 0.75)


@pytest.mark.slow
def test_it_tries_the_views_of_augmenting_clients_and_their_run_is_judged(pictures, monkeypatch):
    case = trained(
        "on_pictures", pictures, **{"training.augment": "flip", "training.local_epochs": 1}
    )
    told, guessed = strength(case), strength(undeclared(case))
    assert min(told.low, guessed.low) > first_metric_alone(undeclared(case), monkeypatch).high
    limits, model = {"server.auc": 1}, case.profile.model.name
    document = audit(case.run.folder, model=model, only="loss,trajectory", fail_above=limits)
    (judged,) = document.gate
    assert judged.outcome == "within", judged.reason


@pytest.mark.slow
def test_convolutions_with_group_norm_and_global_pooling(real_data, tmp_path):
    rows = pq.read_table(real_data / "cifar10-jpeg" / "test.parquet").slice(0, 2000)
    settings = SETTINGS | {
        "data": {"source": str(save(rows, tmp_path / "data.parquet")), "size": 16},
        "model.name": f"{__file__}:pooled_group_norm",
        "split": {"members": 600, "test": 600},
        "federation.rounds": 3,
        "training": {"local_epochs": 5, "batch_size": 32, "learning_rate": 0.03},
    }
    run, named = train(settings=settings).run, {"model.name": settings["model.name"]}
    assert attack_mia("trajectory", run=run, fpr=0.01, settings=named).mia.tpr.value >= 0.35
