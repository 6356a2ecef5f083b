"""A run that a release stored must open whole in every later one.

Never write these zips again. If a test here fails, it is the code that needs a migration.
run-format-1.zip is an audited run on digits, with its weights rounded so that they compress.
runs-format-2.zip holds an audited run of synchronised SGD that stores few rounds, and an audited
recording with its records.
"""

import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _stored():
    shutil.unpack_archive(Path(__file__).parent / "run-format-1.zip", "runs/stored")


def test_it_is_listed_and_gives_the_figures_that_it_gave(cia):
    assert [entry["state"] for entry in cia.json("runs")["runs"]] == ["complete"]
    document = cia.json("attack", "chain", "--mia", "loss")
    assert document["mia"]["auc"]["value"] == pytest.approx(0.56815, abs=1e-4)
    assert document["sia"]["accuracy"]["value"] == 115 / 208


def test_its_audit_still_gives_a_report(cia):
    stored = json.loads(Path("runs/stored/audit.json").read_text())
    document = cia.json("report", "stored")
    assert document["adversaries"][3]["strongest"]["auc"] == stored["attacks"][0]["mia"]["auc"]
    assert "weight-decay (strength 0.005)" in Path(document["report"]).read_text("utf-8")


def test_it_can_be_resumed(cia):
    Path("runs/stored/rounds/0001/round.json").unlink()
    assert len(cia.json("fl", "train", "--resume", "--out", "stored")["rounds"]) == 1


@pytest.mark.parametrize("name", ["sparse", "recorded"])
def test_runs_of_format_2_give_their_reports_and_their_figures(cia, name):
    shutil.unpack_archive(Path(__file__).parent / "runs-format-2.zip", "runs")
    stored = cia.json("report", name)
    again = cia.json("audit", name, "--trust", "--only", "loss,property")
    assert len(again["attacks"]) == len(stored["attacks"]) > 0
    for before, now in zip(stored["attacks"], again["attacks"], strict=True):
        kind = "mia" if "mia" in before else before["attack"]
        key = "accuracy" if kind == "sia" else "auc"
        # A property's figure comes from a replay and a forest, which may round otherwise.
        slack = 0.2 if kind == "property" else 1e-3
        assert now[kind][key]["value"] == pytest.approx(before[kind][key]["value"], abs=slack)
