"""What 0.1.0 trained on a table keeps its encoding: it knew no dates, units, ids or gap markers.

table-sweep-0.1.0.zip holds what `cia sweep --profile table-sweep.toml --out sweep` wrote, less its
plot and cache. Its model takes the 9 inputs and 3 classes of that encoding, and fits no other.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.promises.comparing import figures, moved
from tests.promises.user import visits

STORED = Path(__file__).parent / "stored"
PROFILE = ("--profile", STORED / "table-sweep.toml")
RUN = Path("sweep/6980ac3be7a0")
LOSS = ("--method", "loss")


@pytest.fixture(autouse=True)
def stored():
    shutil.unpack_archive(STORED / "table-sweep-0.1.0.zip", "sweep")
    return json.loads(Path("sweep/sweep.json").read_text("utf-8"))["cells"][0]


def write(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def test_a_new_run_would_encode_these_records_otherwise(cia):
    assert "has a gap, '?'" in cia.refusal("fl", "train", *PROFILE)


def test_the_sweep_keeps_its_run_and_trains_new_ones_alike(cia, stored):
    old, new = cia.json("sweep", *PROFILE, "--out", "sweep", "--set", "sweep.seeds=[0,1]")["cells"]
    assert old["run"] == stored["run"] == str(RUN)
    assert moved(figures(stored), figures(old), slack=0.002) == {}
    assert new["findings"]["verdict"] != "not tested"


def test_the_run_is_attacked_from_a_csv_file(cia, stored):
    write("visits.csv", visits.rows())
    found = cia.json("attack", "mia", "--run", RUN, "--data", "visits.csv", "--trust", *LOSS)
    assert found["mia"]["auc"] == pytest.approx(stored["findings"]["attacks"][0]["mia"]["auc"])


@pytest.mark.parametrize("given", [("--trust",), PROFILE])
def test_the_run_resumes_to_the_same_weights(cia, given):
    final = load_file(RUN / "rounds/0002/result.safetensors")
    shutil.rmtree(RUN / "rounds/0002")
    manifest = json.loads((RUN / "manifest.json").read_text("utf-8"))
    (RUN / "manifest.json").write_text(json.dumps(manifest | {"rounds": None}))
    cia.ok("fl", "train", "--resume", "--out", RUN, *given)
    for name, tensor in load_file(RUN / "rounds/0002/result.safetensors").items():
        np.testing.assert_allclose(tensor, final[name], atol=1e-5)


def test_records_that_were_attached_to_a_recording_keep_their_columns(cia):
    rows = [{"patient_id": n * 7 % 240, "x": n % 2, "label": n % 2} for n in range(240)]
    write("members.csv", rows[:120])
    write("others.csv", rows[120:])
    Path("model.py").write_text("import torch\ndef make(): return torch.nn.Linear(2, 2)")
    save_file({"weight": np.float32([[0, 0], [0, 2]]), "bias": np.float32([1, 0])}, "w.safetensors")
    given = ("--weights", "w.safetensors", "--model", "model.py:make", "--only", "loss")
    sets = ("--members", "members.csv", "--non-members", "others.csv", "--out", "run")
    cia.ok("audit", *given, *sets, "--set", "data.encoding=1")
    attached = json.loads(Path("run/attached.json").read_text("utf-8"))
    assert attached.pop("data") == {"encoding": 1}
    Path("run/attached.json").write_text(json.dumps(attached))
    assert cia.json("attack", "mia", "--run", "run", "--trust", *LOSS)["counts"]["members"] == 60
