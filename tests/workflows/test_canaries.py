import csv
import re
from pathlib import Path

import numpy as np
import pytest

import cia_cli
from cia_cli.base.progress import silent
from cia_cli.runs.reader import Run
from cia_cli.sources.opening import open_case
from tests.handover import recordings as made
from tests.samples import MEMORISING, QUICK, flags, noisy_table, save

PRIVATE = {"federation.rounds": 3, "training.local_epochs": 2, "model.name": "mlp", "canaries": 40}
MODELS = """
import torch
from torch import nn

def tracking():
    norm = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (4, 6)), norm, nn.Flatten(), nn.Linear(24, 4))

class Centred(nn.Linear):
    def __init__(self):
        super().__init__(24, 4)

    def forward(self, inputs):
        return super().forward(inputs - self.training * inputs.mean(dim=0))

def spectral():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(24, 4)), nn.Dropout())
"""


def private_audit(epsilon, **more):
    settings = PRIVATE | {"defence.dp-sgd.epsilon": epsilon}
    return cia_cli.audit(profile="digits", settings=settings, only="loss,trajectory", **more)


def test_canaries_bound_epsilon_where_a_model_memorises(cia):
    source = save(noisy_table(1200), Path("data.parquet"))
    settings = MEMORISING | {"split.test": 300, "split.members": 300, "federation.rounds": 3}
    command = (
        "audit",
        "--data",
        source,
        *flags(settings),
        "--canaries",
        200,
        "--only",
        "trajectory",
    )
    said = cia(*command, "--fail-above", "epsilon=1", "--out", "run")
    assert (said.exit_code, "Above the limit epsilon = 1" in said.stdout) == (3, True)
    bound = cia.json("report", "run")["epsilon"]
    assert (bound["lower"] > 2, bound["claimed"], bound["canaries"]) == (True, None, 200)
    case = open_case("run", None, None, silent)
    rows = case.rows("planted", "withheld")
    assert (case.truth.member[rows] == (case.truth.role[rows] == "planted")).all()
    assert (
        case.dataset.records.labels[rows].numpy() != noisy_table(1200)["label"].to_numpy()[rows]
    ).all()


def test_without_canaries_epsilon_is_not_judged_and_not_printed(cia, run):
    said = cia("audit", run, "--only", "loss", "--fail-above", "epsilon=1")
    assert (said.exit_code, "no defence that has an epsilon" in said.stdout) == (3, True)
    assert "0.00" not in re.findall(
        r"(?i)epsilon\D{0,9}([\d.]+)", said.stdout + (run / "report.html").read_text()
    )


@pytest.mark.slow
def test_gradient_canaries_come_near_an_honest_claim():
    bound = private_audit(8).epsilon
    assert 4 <= bound.from_gradients <= bound.claimed <= 8
    assert not bound.refuted


@pytest.mark.slow
def test_an_honest_epsilon_of_one_passes_on_its_training_and_not_on_the_canaries():
    audit = private_audit(1, fail_above={"server.tpr": 0.1, "epsilon": 1})
    assert [each.outcome for each in audit.gate] == ["within", "within"]
    assert "with secret noise" in audit.gate[1].reason
    assert audit.server.control.outcome == "found"


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["noise", "clipping"])
def test_a_broken_mechanism_refutes_its_claim(broken, monkeypatch):
    from cia_plugins.defences import dp_sgd

    noise, spent, measure = dp_sgd.DpSgd.noise, dp_sgd.spent, dp_sgd.losses_and_norms
    if broken == "noise":
        monkeypatch.setattr(dp_sgd.DpSgd, "noise", lambda *of: noise(*of) / 3)
        monkeypatch.setattr(dp_sgd, "spent", lambda added, *of: spent(3 * added, *of))
    else:
        monkeypatch.setattr(
            dp_sgd, "losses_and_norms", lambda *of: (measure(*of)[0], measure(*of)[1] / 5)
        )
    audit = private_audit(1)
    assert (audit.epsilon.refuted, audit.severity) == (True, "critical")
    assert "is refuted" in Path(audit.report).read_text("utf-8")


@pytest.mark.slow
def test_canaries_for_ones_own_training_are_read_back_and_refute_a_false_claim(cia):
    inputs, labels = made.noisy_digits()
    np.savez("spare.npz", x=inputs[:300], y=labels[:300])
    written = cia.json(
        "canaries", "--data", "spare.npz", "--count", 200, "--out", "made", "--seed", 0
    )
    planted, data = np.load(written["planted"]), (inputs[300:], labels[300:])
    sources = [np.flatnonzero((inputs == row).all(axis=1))[0] for row in planted["x"]]
    assert (labels[sources] != planted["label"]).all()
    both = tuple(
        np.concatenate([planted[name], own]) for name, own in zip(("x", "label"), data, strict=True)
    )
    run = made.Loop(
        data=both, owners=np.arange(written["planted_count"] + made.MEMBERS) % 3
    ).record()
    clients = made.NAMES[(written["planted_count"] + np.arange(made.MEMBERS)) % 3]
    declared = {"defence.dp-sgd.epsilon": 1}
    bound = (
        made.Loop(data=data).audit(run, clients=clients, canaries="made", settings=declared).epsilon
    )
    assert (bound.claim, bound.claimed, bound.refuted, bound.from_gradients) == (
        "declared",
        1,
        True,
        None,
    )


def test_a_tables_canaries_keep_its_columns_and_overwrite_nothing(cia):
    Path("few.csv").write_text("age,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(40)))
    command = ("canaries", "--data", "few.csv", "--out", "made", "--count")
    assert "10 to 40" in cia.refusal(*command, 41)
    assert "made/add-to-training.csv" in cia.ok(*command, 20).stdout
    rows = [
        r for f in Path("made").glob("*.csv") for r in csv.DictReader(f.read_text().splitlines())
    ]
    assert [row["label"] for row in rows] == ["ba"[int(row["age"]) % 2] for row in rows]
    assert (len(rows), "is taken" in cia.refusal(*command, 20)) == (20, True)


@pytest.mark.parametrize(
    ("model", "words"),
    [("tracking", "into 1.running_mean"), ("Centred", "others in the batch"), ("spectral", None)],
)
def test_no_epsilon_is_promised_for_a_model_that_would_void_it(cia, data, model, words):
    Path("mine.py").write_text(MODELS)
    command = (
        "fl",
        "train",
        "--data",
        data,
        *flags(QUICK),
        "--model",
        f"mine.py:{model}",
        "--defence",
        "dp-sgd",
    )
    assert (words or "accountant's epsilon") in (
        cia.refusal(*command) if words else cia.ok(*command).stdout
    )


def test_the_size_of_a_poisson_batch_is_not_published(data):
    settings = {"data.source": str(data), "federation.protocol": "sgd", "training.batch_size": 8}
    run = Run.open(Path(cia_cli.train(settings=settings | {"defence.dp-sgd.noise": 1}).run))
    assert {update.count for marker in run.markers for update in marker.updates} == {8}
