import json
from functools import partial

import pyarrow as pa
import pytest

from cia_cli import audit, train
from tests.samples import QUICK, flags, noisy_table, save

# No gate passes on a model that has learnt nothing.
LEARNING = QUICK | {"training.local_epochs": 5}


@pytest.fixture
def gate(cia):
    def judge(run, *limits, only="loss"):
        words = [word for limit in limits for word in ("--fail-above", limit)]
        result = cia("audit", run, "--only", only, *words)
        return result.exit_code, result.stdout

    return judge


def test_it_compares_the_upper_end_and_not_the_value(gate, unseen_run):
    tpr = audit(unseen_run, only="trajectory").server.strongest.rates[0].tpr
    code, shown = gate(unseen_run, f"server.tpr={(tpr.value + tpr.high) / 2}", only="trajectory")
    assert (code, "Above the limit server.tpr" in shown) == (3, True)
    assert "Verdict: The gate is not passed." in shown
    code, shown = gate(unseen_run, f"server.tpr={tpr.high}", only="trajectory")
    assert code == 0
    assert "Within the limit" in shown
    assert "without fedmia, grad, lira" in shown


def test_every_limit_must_hold(gate, memorised_run):
    judge = partial(gate, memorised_run, only="trajectory")
    assert judge("server.auc=1", "server.source=1", "server.recall=1")[0] == 0
    assert judge("server.auc=1", "server.source=0.3")[0] == 3
    assert judge("server.auc=0.6", "server.auc=1")[0] == 3


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("server.tpr@0.001=1", "needs 999 calibration non-members"),
        ("aggregate.chain=1", "source inference is not tested"),
        ("server.tpr=1", "the audit left out trajectory"),
        ("model.source=1", "source inference is not tested"),
    ],
)
def test_missing_evidence_does_not_pass(gate, memorised_run, limit, words):
    code, shown = gate(memorised_run, limit)
    assert code == 3
    assert words in shown


def test_an_adversary_that_was_not_tested_does_not_pass(cia, gate, data):
    cia.ok(
        "fl",
        "train",
        "--data",
        data,
        *flags(LEARNING),
        "--defence",
        "secure-aggregation",
        "--out",
        "run",
    )
    assert gate("run", "server.auc=1")[0] == 3
    assert gate("run", "aggregate.auc=1", only="trajectory-aggregate")[0] == 0


@pytest.mark.parametrize(
    "more", [[], ["--resume"], ["--rounds", 1], ["--resume", "--out", "lost", "--seed", 1]]
)
def test_it_never_judges_a_run_that_was_picked_by_default(cia, run, tmp_path, monkeypatch, more):
    monkeypatch.setenv("CIA_RUNS", str(tmp_path))
    result = cia("audit", "--fail-above", "server.auc=1", *more)
    assert (result.exit_code, result.stdout) == (3, "")
    assert "picked by default" in result.stderr
    assert list(tmp_path.glob("*/manifest.json")) == [run / "manifest.json"]


def test_json_is_printed_also_when_the_gate_fails(cia, data):
    command = ["--data", data, *flags(QUICK), "--only", "loss", "--fail-above", "model.auc=0"]
    result = cia("audit", *command, "--json")
    assert result.exit_code == 3
    assert json.loads(result.stdout)["gate"][0]["outcome"] == "above"


def test_a_run_that_understates_the_leak_does_not_pass(gate, data, tmp_path):
    train(settings=LEARNING | {"data.source": str(data), "storage.keep_updates": 1}, out="few")
    code, shown = gate("few", "server.auc=1", only="trajectory")
    assert (code, "stores 3 of the 9 updates" in shown) == (3, True)
    twice = save(pa.concat_tables([noisy_table()] * 2), tmp_path / "twice.parquet")
    train(settings=LEARNING | {"data.source": str(twice)}, out="copies")
    code, shown = gate("copies", "server.auc=1", only="trajectory")
    assert (code, "premise non-members is open" in shown) == (3, True)
