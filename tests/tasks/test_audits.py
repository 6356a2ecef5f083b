"""Tasks other than classification, from the table to the report."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from safetensors.torch import save_model
from sklearn.datasets import load_diabetes
from torch import nn

import cia_cli
from cia_cli.core.records import Records
from cia_cli.data.sources import load_dataset
from cia_cli.schema.documents.audit import AuditDocument
from cia_cli.schema.profile import DataOptions, Profile
from cia_cli.tasks.catalogue import task_named
from tests.samples import QUICK, flags, noisy_table, save

COUNTS = f"{Path(__file__).parents[2] / 'examples' / 'counts.py'}:Poisson"
FEW = {"shadows.count": 2, "membership.prediction.steps": 50, "federation.rounds": 5}
MODELS = """
import torch
from torch import nn
from cia_cli.plugin import Task

def small(in_features, classes):
    return nn.Sequential(nn.Linear(in_features, 64), nn.ReLU(), nn.Linear(64, classes))

def sigmoid(in_features, classes):
    return nn.Sequential(*small(in_features, classes), nn.Sigmoid())

class TwoParts(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = small(24, classes)

    def forward(self, first, *, rest):
        return self.body(torch.cat([first, rest], dim=1))

def in_two(row):
    values = [row[f"x{n}"] for n in range(24)]
    return {"first": values[:2], "rest": values[2:]}

class Averaged(Task):
    quality = lambda self, outputs, labels: 0
    losses = lambda self, outputs, labels: (outputs - labels).square().mean()

def in_one(row):
    return [row[f"x{n}"] for n in range(24)]
"""


@pytest.fixture(autouse=True)
def _users_code(_temporary_home):
    Path("mine.py").write_text(MODELS)


def diabetes(rows=slice(None), path="diabetes.csv"):
    data = load_diabetes()
    columns = dict(zip(data.feature_names, data.data[rows].T, strict=True))
    pyarrow.csv.write_csv(pa.table(columns | {"label": data.target[rows]}), path)
    return path


def tagged(rows=400):
    table = noisy_table(rows)
    rng = np.random.default_rng(1)
    values = np.stack([table[f"x{n}"].to_numpy() for n in range(3)], axis=1)
    return table.drop_columns("label"), values + rng.normal(size=values.shape) > 0


def assert_every_attack_ran_and_the_server_wins(audit):
    assert (audit.verdict, audit.skipped) == ("leak", [])
    assert {"prediction", "lira", "rmia", "grad", "fedmia"} < {t.method for t in audit.server.tried}
    assert audit.server.strongest.auc.low > 0.8
    assert audit.server.source.accuracy.low > audit.server.source.label_only_accuracy.high


@pytest.mark.slow
def test_diabetes_as_a_regression_leaks_to_the_server(cia):
    audit = AuditDocument(
        **cia.json("audit", "--data", diabetes(), "--task", "regression", *flags(FEW))
    )
    assert_every_attack_ran_and_the_server_wins(audit)
    assert (audit.quality, audit.test_accuracy.low > 0.1) == ("R²", True)
    assert "lowest quarter" in [each.name for each in audit.server.breakdown.by_class]
    assert "The model's R² is" in Path(audit.report).read_text("utf-8")


@pytest.mark.slow
def test_diabetes_is_at_chance_on_records_that_never_trained():
    settings = FEW | {"task": "regression", "data.source": diabetes(slice(200), "first.csv")}
    run = cia_cli.train(settings=settings).run
    sides = diabetes(slice(200, 320), "a.csv"), diabetes(slice(320, None), "b.csv")
    audit = cia_cli.audit(run, members=sides[0], non_members=sides[1])
    assert audit.verdict == "no evidence"
    assert all(trial.auc.low < 0.5 for trial in audit.server.tried)


@pytest.mark.slow
def test_multi_label_leaks_to_the_server():
    table, tags = tagged()
    source = save(table.append_column("label", pa.array(tags.tolist())), Path("tags.parquet"))
    audit = cia_cli.audit(settings=FEW | {"task": "multi-label", "data.source": str(source)})
    assert_every_attack_ran_and_the_server_wins(audit)
    assert audit.quality == "micro-F1"


def test_every_way_to_write_several_labels_gives_the_same_flags():
    table, tags = tagged(60)
    names = [[name for name, has in zip("abc", row, strict=True) if has] for row in tags]
    forms = {
        "lists": {"label": names},
        "numbered": {"label": [np.flatnonzero(row).tolist() for row in tags]},
        "arrays": {"label": tags.astype(int).tolist()},
        "text": {"label": [" | ".join(row) or None for row in names]},
        "pandas": {"label": list(map(str, names))},
        "sets": {"label": [str(set(row)) for row in names]},
        "numpy's names": {"label": [str(np.array(row)) for row in names]},
        "printed flags": {"label": list(map(str, tags.astype(int).tolist()))},
        "numpy's flags": {"label": list(map(str, tags.astype(float)))},
        "columns": dict(zip("abc", tags.T, strict=True)),
        "words": dict(zip("abc", np.where(tags, "Yes", "no").T, strict=True)),
    }
    for name, columns in forms.items():
        source = save(pa.table(table.to_pydict() | columns), Path(f"{name}.parquet"))
        profile = Profile(data=DataOptions(source=str(source), label=",".join(columns)))
        records = load_dataset(profile, task_named("multi-label")).records
        assert records.labels.tolist() == tags.tolist(), name
        assert records.stored.shape == (60, 24), name


@pytest.mark.parametrize(
    ("task", "cells", "message"),
    [
        ("multi-label", ["a", "b", "c", "a b", "a c", "b c", "a b c", "b"], "set apart by spaces"),
        ("multi-label", [0, 1, None, 1], "is empty in row 2"),
        ("regression", [36.6], "the same for every record"),
        (None, ["0.5", "1.25", "<0.1", "3"], "has fractions"),
    ],
)
def test_labels_that_would_be_misread_are_refused(task, cells, message):
    table = (
        noisy_table().drop_columns("label").append_column("label", [cells * (400 // len(cells))])
    )
    with pytest.raises(cia_cli.InputError, match=message):
        cia_cli.train(settings={"task": task, "data.source": str(save(table, Path("odd.parquet")))})


def test_without_a_task_fractions_are_refused_and_many_whole_numbers_warned_of(cia, data):
    one_round = ("fl", "train", "--rounds", 1, "--local-epochs", 1)
    refusal = cia.refusal(*one_round, "--data", data, "--label", "x0")
    assert "fractions" in refusal
    assert "--task regression" in refusal
    warnings = cia.json(*one_round, "--data", diabetes())["warnings"]
    assert "214 whole numbers" in warnings[0]
    said = cia.json(*one_round, "--data", diabetes(), "--task", "classification")["warnings"]
    assert not any("whole numbers" in each for each in said)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--task", "regresion"], "Did you mean 'regression'"),
        (["--task", "mine.py:small"], "subclass of cia_cli.plugin.Task"),
        (["--task", "regression", "--data", "digits"], "one class a record"),
        (["--task", "multi-label", "--label", "x0,x1"], "which is no flag"),
        (["--label", "x0,x1"], "--task multi-label or --task regression"),
        (["--task", "mine.py:Averaged"], "its losses have shape () for"),
        (["--task", COUNTS, "--label", "x0"], "not finite on the label [-"),
        (["--task", "multi-label", "--label", "x0"], "have fractions"),
        (["--preprocess", "mine.py:in_two"], "several tensors (rest)"),
        (["--task", "multi-label", "--model", "mine.py:sigmoid"], "gives probabilities"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(cia, data, words, message):
    assert message in cia.refusal("fl", "train", "--data", data, *words)


@pytest.mark.parametrize("protocol", ["fedavg", "sgd"])
def test_regression_trains_under_dp_sgd_and_on_several_columns(cia, data, protocol):
    training = ("--data", data, "--task", "regression", "--label", "x0,x1", "--protocol", protocol)
    said = cia.ok("fl", "train", *training, "--rounds", 2, "--defence", "dp-sgd").stdout
    assert "Test R²" in said
    cia.ok("attack", "chain", "--mia", "loss", "--scores", "scores.csv")
    assert "quarter" in Path("scores.csv").read_text()


@pytest.mark.slow
def test_property_inference_on_a_regression():
    table = noisy_table(800)
    marked = table.append_column("high", pa.array(table["x5"].to_numpy() > 0.5))
    settings = {"data.source": str(save(marked, Path("marked.parquet"))), "data.property": "high"}
    settings |= {"task": "regression", "model.name": "mine.py:small", "federation.rounds": 60}
    assert cia_cli.attack_property(settings=settings).property.auc.low > 0.6


def test_a_regression_that_was_trained_elsewhere_keeps_its_units(cia):
    data = load_diabetes()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))
    inputs, labels = (torch.tensor(each[:60]).float() for each in (data.data, data.target))
    steps = torch.optim.Adam(network.parameters(), 0.3)
    for _ in range(1500):
        steps.zero_grad()
        nn.functional.mse_loss(network(inputs)[:, 0], labels).backward()
        steps.step()
    save_model(network, "model.safetensors")
    sides = ("--members", diabetes(slice(60), "in.csv"), "--non-members", diabetes(slice(60, None)))
    command = ("audit", "--weights", "model.safetensors", "--model", "mine.py:small", *sides)
    assert "--task" in cia.refusal(*command)
    audit = cia.json(
        *command, "--task", "regression", "--only", "loss,rmia", *flags({"shadows.count": 2})
    )
    assert all(trial["auc"]["low"] > 0.5 for trial in audit["adversaries"][0]["tried"])
    assert len(audit["adversaries"][0]["tried"]) == 2
    r2 = 1 - nn.functional.mse_loss(network(inputs)[:, 0], labels) / labels.var(correction=0)
    assert audit["train_accuracy"]["value"] == pytest.approx(r2.item(), abs=1e-4)
    assert audit["verdict"] == "leak"


def test_the_example_task_learns_leaks_and_must_be_named_again(cia):
    table = noisy_table(600).drop_columns("label")
    visits = np.random.default_rng(0).poisson(np.exp(0.7 * table["x0"].to_numpy()))
    source = save(table.append_column("visits", pa.array(visits)), Path("visits.parquet"))
    training = ("--data", source, "--label", "visits", "--task", COUNTS, "--rounds", 4)
    audit = AuditDocument(**cia.json("audit", *training, "--only", "trajectory"))
    assert (audit.quality, audit.test_accuracy.low > 0) == ("deviance explained", True)
    assert audit.server.strongest.auc.low > 0.8
    assert "name it again with --task" in cia.refusal("attack", "mia", "--method", "loss")
    cia.ok("attack", "mia", "--method", "loss", "--task", COUNTS)


def test_a_model_with_two_inputs_is_audited_as_its_twin_with_one(data):
    def aucs(model, preprocess):
        named = {"model": f"mine.py:{model}", "preprocess": f"mine.py:{preprocess}"}
        settings = QUICK | {"data.source": str(data), "split.members": 0.5, "shadows.count": 1}
        audit = cia_cli.audit(settings=settings, only="trajectory,lira,grad", **named)
        assert not any(each.failed for each in audit.skipped)
        return audit.server.strongest.auc

    one, two = aucs("small", "in_one"), aucs("TwoParts", "in_two")
    assert two.low > 0.7
    assert one.low < two.value < one.high


def test_records_that_differ_only_in_a_field_are_two_records():
    plain = Records(torch.zeros(2, 3), torch.zeros(2).long())
    masked = replace(plain, fields={"mask": torch.tensor([[0], [1]])})
    assert (len(set(plain.hashes)), len(set(masked.hashes))) == (1, 2)
    assert masked.fingerprint != plain.fingerprint
    assert (masked + masked[1:]).fields["mask"].tolist() == [[0], [1], [1]]


def test_a_frozen_part_that_the_recording_shows_to_have_trained_is_refused():
    network = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))
    with cia_cli.Recorder("run") as recorder:
        recorder.start_round(network)
        recorder.end_round({name: 1.01 * each for name, each in network.state_dict().items()})
    records = {"members": diabetes(slice(60), "in.csv"), "non_members": diabetes(slice(60, None))}
    settings = {"task": "regression", "training.train_only": "2"}
    with pytest.raises(cia_cli.InputError, match=r"leaves out 0\.weight"):
        cia_cli.audit("run", model="mine.py:small", settings=settings, **records)
