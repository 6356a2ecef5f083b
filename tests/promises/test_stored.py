"""A sweep, its audits and a profile that 0.1.0 stored must open whole in every later release.

Never write the files in stored/ again. If a test here fails, it is the code that needs a migration.
sweep-0.1.0.zip holds what `cia sweep --profile sweep.toml --out sweep` wrote, less its plot and
all but one of its cached signals. Two of its runs were then audited, and their pages removed.
"""

import csv
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.promises.comparing import figures, leaves, lost, moved, shape

STORED = Path(__file__).parent / "stored"
SWEEP = ("sweep", "--profile", STORED / "sweep.toml", "--out", "sweep")
TRIPWIRE = ("--plugin", STORED.parent / "user" / "tripwire.py")


@pytest.fixture
def stored_sweep():
    shutil.unpack_archive(STORED / "sweep-0.1.0.zip", "sweep")
    return json.loads(Path("sweep/sweep.json").read_text("utf-8"))


def training_files():
    """The run folders, and what training wrote in them, with the marks that a rewrite changes."""
    files = (path for path in Path("sweep").glob("*/rounds/**/*") if path.is_file())
    folders = {path.name: None for path in Path("sweep").iterdir() if path.is_dir()}
    return folders | {str(f): (f.stat().st_ino, f.stat().st_mtime_ns) for f in files}


def table():
    return list(csv.DictReader(Path("sweep/sweep.csv").read_text("utf-8").splitlines()))


def test_a_sweep_goes_on_without_training_and_gives_its_figures(cia, stored_sweep):
    files, rows = training_files(), table()
    cia.ok(*SWEEP, *TRIPWIRE)
    # The stored figures are those of the first client alone.
    again = cia.json(*SWEEP, *TRIPWIRE, "--set", "attack.participant=0")
    assert training_files() == files
    assert not Path("tripped").exists()
    assert lost(shape(stored_sweep), shape(again)) == []
    assert moved(figures(stored_sweep), figures(again), slack=0.002) == {}
    assert len(table()) == len(rows)
    assert table()[0].keys() >= rows[0].keys()
    assert Path(again["plot"]).is_file()
    for cell in again["cells"]:
        warned = any("its version 1 stored" in each for each in cell["findings"]["warnings"])
        assert warned == (cell["variant"] == "sparse")


def test_without_its_cache_a_sparse_run_is_replayed_and_that_trips_the_wire(cia, stored_sweep):
    for cache in list(Path("sweep").glob("*/cache")):
        shutil.rmtree(cache)
    files = training_files()
    again = cia.json(*SWEEP, *TRIPWIRE, "--set", "sweep.grid.federation.clients=[2]")
    assert Path("tripped").exists()
    assert training_files() == files
    assert [cell["run"] for cell in again["cells"]] == [
        cell["run"] for cell in stored_sweep["cells"][::2]
    ]


@pytest.mark.parametrize("variant", ["noisy", "sparse"])
def test_an_audit_gives_its_report_with_all_that_it_held(cia, stored_sweep, variant):
    runs = (Path(cell["run"]) for cell in stored_sweep["cells"] if cell["variant"] == variant)
    (audit,) = (run / "audit.json" for run in runs if (run / "audit.json").exists())
    content = audit.read_bytes()
    document = cia.json("report", audit.parent)
    assert moved(leaves(json.loads(content)), leaves(document)) == {}
    assert document["defences"][0]["name"] in Path(document["report"]).read_text("utf-8")
    assert audit.read_bytes() == content


def test_a_profile_with_every_key_trains_and_the_run_keeps_its_values(cia):
    rng = np.random.default_rng(0)
    with Path("table.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["a", "b", "site", "person", "smoker", "outcome"])
        for row, (a, b, c) in enumerate(rng.normal(size=(500, 3))):
            smoker, outcome = ("no", "yes")[int(c > 0)], ("well", "ill")[int(a > 0)]
            writer.writerow([a, b, ("north", "south")[row % 2], row // 2, smoker, outcome])
    trained = cia.json("fl", "train", "--profile", STORED / "every-key.toml", "--out", "run")

    given = tomllib.loads((STORED / "every-key.toml").read_text("utf-8"))
    assert [each["name"] for each in trained["defences"]] == list(given["defence"])
    kept = json.loads(Path("run/manifest.json").read_text("utf-8"))["simulation"]["profile"]
    # A run stores neither of these sections, and has its data by an absolute path.
    del given["records"], given["sweep"]
    given["data"]["source"] = str(Path("table.csv").resolve())
    assert moved(leaves(given), leaves(kept)) == {}
