"""A run that the first release stored must open whole in every later one.

Never write run-format-1.zip again. If a test here fails, it is the code that needs a migration.
It is an audited run on digits, with its weights rounded so that they compress.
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
