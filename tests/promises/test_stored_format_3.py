"""Runs of format 3, which the last build of 0.1.0 stored, open whole with their audits.

Never write runs-format-3.zip again. If a test here fails, it is the code that needs a migration.
It holds three folders, less their caches, pages and plots:

- `simulated` trained on the digits with Adam, DP-SGD and canaries, and was audited with two gates.
- `recorded` is a plain loop on user/points.py, audited with a gate that could not be judged.
- `sweep` is what `cia sweep --profile private-sweep.toml --out sweep` wrote.

Both audits ran every attack but `prediction`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from cia_cli.runs.reader import Run
from tests.promises.comparing import leaves, lost, moved, shape

STORED = Path(__file__).parent / "stored"
RUNS = ["simulated", "recorded"]


@pytest.fixture(autouse=True)
def _unpacked():
    shutil.unpack_archive(STORED / "runs-format-3.zip")


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def aucs(findings):
    attacks = (each["mia"] for each in findings["attacks"] if "mia" in each)
    return {each["method"]: each["auc"]["value"] for each in attacks}


@pytest.mark.parametrize("run", RUNS)
def test_the_report_holds_every_key_and_value_of_the_stored_audit(cia, run):
    assert read(f"{run}/manifest.json")["format_version"] == 3
    stored = read(f"{run}/audit.json")
    document = cia.json("report", run)
    assert moved(leaves(stored), leaves(document)) == {}
    page = Path(document["report"]).read_text("utf-8")
    assert {"simulated": "dp-sgd", "recorded": "north"}[run] in page
    assert stored["adversaries"][3]["strongest"]["method"] in page
    assert "Keep a copy to sign" not in page
    assert read(f"{run}/audit.json") == stored


@pytest.mark.parametrize("run", RUNS)
def test_the_run_is_audited_again_with_the_same_figures(cia, run):
    stored, quick = read(f"{run}/audit.json"), {"loss", "grad", "trajectory-plain"}
    again = cia.json("audit", run, "--trust", "--only", ",".join(sorted(quick)))
    repeated = [a for a in stored["attacks"] if {p["name"] for p in a["plugins"]} <= quick]
    assert lost(shape(stored | {"attacks": repeated}), shape(again)) == []
    for method in quick:
        assert aucs(again)[method] == pytest.approx(aucs(stored)[method], abs=0.002)


def test_a_run_with_seeded_noise_resumes_to_the_same_weights_and_is_not_called_secret(cia):
    last = Path("simulated/rounds/0002/result.safetensors")
    final = load_file(last)
    shutil.rmtree(last.parent)
    manifest = read("simulated/manifest.json") | {"rounds": None}
    Path("simulated/manifest.json").write_text(json.dumps(manifest))
    cia.ok("fl", "train", "--resume", "--out", "simulated", "--trust")
    for name, tensor in load_file(last).items():
        np.testing.assert_allclose(tensor, final[name], atol=1e-4)
    assert not Run.open(Path("simulated")).manifest.simulation.secret_noise


def test_the_sweep_goes_on_from_its_run(cia):
    stored = read("sweep/sweep.json")
    again = cia.json("sweep", "--profile", STORED / "private-sweep.toml", "--out", "sweep")
    assert lost(shape(stored), shape(again)) == []
    (before,), (now,) = stored["cells"], again["cells"]
    assert now["run"] == before["run"]
    # A new training would draw secret noise, and give other figures.
    assert aucs(now["findings"]) == pytest.approx(aucs(before["findings"]), abs=0.002)
    assert not Path(now["run"], "noise.secret").exists()
