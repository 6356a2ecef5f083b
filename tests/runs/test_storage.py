"""The limit of a run's cache, and runs that cannot be written to, as commands meet them."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from cia_cli import attack_embedding, attack_mia, attack_property, audit, report, train
from cia_cli.base.errors import InputError
from cia_cli.base.files import is_writable
from cia_cli.base.progress import Step, silent
from cia_cli.runs.reader import Run
from cia_cli.schema.profile import load_profile, training_settings
from cia_cli.sources.opening import open_case
from tests.permissions import as_a_plain_user, read_only
from tests.samples import QUICK, noisy_table, save

NONE = {"storage.cache_gb": 0}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run, and the figures that it gives with a cache."""
    folder = tmp_path_factory.mktemp("storage")
    data = {"data.source": str(save(noisy_table(), folder / "data.parquet")), "shadows.count": 2}
    train(settings=QUICK | data, out=folder / "run")
    return folder / "run", attack_mia("lira", run=folder / "run").mia


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "shelf" / "run")


def cached(run):
    return sum(path.stat().st_size for path in (run / "cache").iterdir())


def shadows_trained(events):
    return sum(isinstance(e, Step) and "Training shadow" in e.task and e.done > 0 for e in events)


def test_the_limit_is_no_part_of_the_training():
    assert training_settings(load_profile("digits", NONE)) == training_settings(
        load_profile("digits", {})
    )


def test_a_limit_shrinks_the_cache_at_once_and_is_remembered(cia, run):
    half = cached(run) // 2
    cia.ok(
        "attack", "mia", "--method", "loss", "--run", run, "--set", f"storage.cache_gb={half}e-9"
    )
    assert 0 < cached(run) <= half
    assert Run.open(run).cache.limit == pytest.approx(half)
    assert open_case(run, None, {"storage.cache_gb": 1}, silent).run.cache.limit == 1e9
    assert Run.open(run).cache.limit == 1e9
    train(out=run, resume=True, settings=NONE)
    assert cached(run) == 0
    with pytest.raises(InputError, match=r"storage\.cache_gb"):
        attack_mia("loss", run=run, settings={"storage.cache_gb": -1})


def test_with_no_cache_the_figures_are_the_same_and_shadows_are_trained_once(run, original):
    events = []
    document = audit(run, only="lira,rmia", settings=NONE, progress=events.append)
    (lira,) = (each.mia for each in document.attacks if each.mia.method == "lira")
    assert (lira.auc, shadows_trained(events), cached(run)) == (original[1].auc, 2, 0)


def test_what_watched_the_training_outlives_the_cache_and_a_read_only_run_gets_its_plot():
    settings = NONE | {"data.property": "slanted", "model.name": "narrow", "federation.rounds": 12}
    live, events = attack_property(settings=settings, out="run"), []
    shutil.rmtree("run/cache", ignore_errors=True)
    with read_only(Path("run")):
        again = attack_property(run="run", out="plots", progress=events.append)
    assert (again.property, again.plots) == (live.property, ["plots/property-scores.png"])
    assert "played again" not in str(events)


def test_a_read_only_run_is_audited_with_its_cache_and_its_report_is_found_again(run, monkeypatch):
    events = []
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    with read_only(run.parent):
        document = audit(run, only="lira", settings=NONE, progress=events.append)
        assert report(run).report == document.report
    folder = Path(document.report).parent
    assert (folder.parent, folder.stat().st_mode & 0o777) == (Path("runs/outputs"), 0o700)
    assert str(folder) in str(events)
    assert shadows_trained(events) == 0
    assert not any(path.is_file() for path in Path().glob("cia-*/*"))


def test_with_nowhere_to_write_the_work_is_refused_until_out_is_given(cia, run, monkeypatch):
    monkeypatch.setenv("CIA_RUNS", str(run.parent))
    records = [save(noisy_table(seed=n), Path(f"{n}.parquet")) for n in (1, 2)]
    given = ("--members", records[0], "--non-members", records[1], "--accuracy", 0.3)
    with read_only(run.parent):
        assert "CIA_RUNS" in cia.refusal("audit", run)
        assert "is taken" in cia.refusal("audit", run, "--out", ".")
        assert "Cannot write" in cia.refusal("fl", "train", "--resume", "--out", run)
        save_in_it = ("--column", "x0", "--run", run, "--save", run / "sheet")
        assert "Cannot write" in cia.refusal("attack", "attribute", *save_in_it)
        document = cia.json("audit", run, "--only", "loss", *given, "--out", "results")
    assert document["report"] == "results/report.html"
    assert Path("results/audit.json").is_file()
    with pytest.raises(InputError, match="writes nothing"):
        attack_embedding(run=run, out="results")


@pytest.mark.parametrize("mode", [0o500, 0])
def test_a_cache_that_is_closed_to_the_user_is_done_without(run, original, mode):
    events = []
    (run / "cache").chmod(mode)
    with as_a_plain_user():
        assert attack_mia("lira", run=run, settings=NONE, progress=events.append).mia == original[1]
    assert shadows_trained(events) == (0 if mode else 2)
    (run / "cache").chmod(0o700)


def test_a_round_that_may_not_be_read_is_refused_before_the_work(run):
    (run / "rounds/0002/update-0001.safetensors").chmod(0)
    with as_a_plain_user(), pytest.raises(InputError, match="may not read"):
        Run.open(run)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_someone_elses_file_in_a_sticky_folder_cannot_be_replaced(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    folder.chmod(0o1777)
    for name in ("mine", "theirs"):
        (folder / name).touch()
    for path in (folder, folder / "theirs"):
        os.chown(path, 1234, 1234)
    with as_a_plain_user():
        able = [is_writable(folder, name) for name in ("mine", "new", "theirs", None)]
        with pytest.raises(PermissionError):
            (folder / "mine").replace(folder / "theirs")
    assert able == [True, True, False, False]
