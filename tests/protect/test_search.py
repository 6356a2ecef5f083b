"""`cia protect` from a leaking run to a confirmed profile, and what it refuses."""

import json
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import cia_cli
from cia_cli.base.progress import Partial
from cia_cli.kinds.audit.selection import Attempts
from cia_cli.runs.manifest import read_manifest
from cia_cli.workflows import cells
from tests.samples import save
from tests.user_models import reference

LIMITS = {"server.tpr": 0.12}
TRAINING = {
    "model.name": reference("wide"),
    "split.test": 800,
    "split.members": 400,
    "federation.partition": "iid",
    "federation.clients": 2,
    "federation.rounds": 2,
    "training.local_epochs": 6,
    "training.learning_rate": 0.2,
    "shadows.count": 2,
    "membership.prediction.steps": 50,
}


def table(rows=1600):
    """The first four numbers decide the label, but for a fifth that are drawn at random."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(rows, 24))
    labels = np.where(rng.random(rows) < 0.2, rng.integers(4, size=rows), inputs[:, :4].argmax(1))
    return pa.table({f"x{n}": column for n, column in enumerate(inputs.T)} | {"label": labels})


@pytest.fixture(scope="module")
def leaking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaking")
    source = save(table(), folder / "data.parquet")
    return cia_cli.train(settings=TRAINING | {"data.source": str(source)}, out=folder / "run").run


class Stop(BaseException):
    pass


@pytest.fixture(scope="module")
def searched(leaking, tmp_path_factory):
    """A search that was stopped after two trials and taken up again, with what it did."""
    out, seen = tmp_path_factory.mktemp("searched") / "search", {"trained": [], "scored": {}}
    trained, attempt_all = cells.Planned.trained, Attempts.attempt_all

    def noting_training(planned, *given):
        seen["trained"].append(planned.number)
        return trained(planned, *given)

    def noting_rows(attempts):
        rows = attempts.case.truth.rows("evaluate", "calibrate", "select")
        seen["scored"][attempts.case.run.folder] = {*rows.tolist()}
        attempt_all(attempts)

    def stop(event):
        if isinstance(event, Partial) and len(event.results.trials) == 2:
            raise Stop

    asked = {"limits": LIMITS, "trials": 5, "out": out, "trust": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells.Planned, "trained", noting_training)
        patch.setattr(Attempts, "attempt_all", noting_rows)
        with pytest.raises(Stop):
            cia_cli.protect(leaking, **asked, progress=stop)
        return cia_cli.protect(leaking, **asked), seen


def test_the_choice_passes_a_full_audit_where_the_run_did_not(searched):
    found, _ = searched
    assert found.undefended.state == "above"
    assert found.undefended.leakage["server.tpr"].value > LIMITS["server.tpr"]
    assert found.chosen.leakage["server.tpr"].high <= LIMITS["server.tpr"]
    assert found.chosen.metrics["accuracy"].low > 0.5
    audit = json.loads(Path(found.chosen.run, "audit.json").read_text())
    assert [each["outcome"] for each in audit["gate"]] == ["within"]
    assert not [each for each in audit["skipped"] if each["why"] in ("choice", "cost")]
    assert "chosen by trials on the same private data" in Path(found.report).read_text()
    assert Path(found.plot).read_bytes().startswith(b"\x89PNG")


def test_no_trial_is_judged_on_a_record_that_confirms(searched):
    found, seen = searched
    confirming = [seen["scored"][Path(each.run)] for each in found.confirmations]
    searching = [rows for run, rows in seen["scored"].items() if run.parent.name == "unfinished"]
    assert len(searching) >= 2
    assert min(map(len, searching + confirming)) > 500
    assert set().union(*searching).isdisjoint(set().union(*confirming))


def test_a_search_that_is_stopped_makes_no_trial_twice(searched):
    found, seen = searched
    assert seen["trained"] == [0, 1, 2, 3, 4, 5]
    assert [each.number for each in found.trials] == [1, 2, 3, 4, 5]
    assert not Path(found.folder, "unfinished").exists()


def test_the_profile_trains_the_choice_again_with_new_secret_noise(searched):
    found, _ = searched
    again, confirmed = cia_cli.train(found.profile, out="again"), Path(found.chosen.run)
    ours, theirs = (read_manifest(each).simulation for each in (Path(again.run), confirmed))
    assert (ours.profile, ours.secret_noise) == (theirs.profile, True)
    assert ours.profile.model.name == TRAINING["model.name"]
    assert again.defences[0].guarantee == found.chosen.guarantee
    assert Path("again/noise.secret").read_bytes() != (confirmed / "noise.secret").read_bytes()
    written = tomllib.loads(Path(found.profile).read_text())
    assert written["training"]["learning_rate"] == found.chosen.settings["training.learning_rate"]


def test_the_file_for_opacus_runs_and_has_each_clients_noise(searched):
    found, _ = searched
    (handover,) = found.chosen.handovers
    noises = runpy.run_path(found.own_stack)["NOISE"]
    assert noises == {each.client: each.noise_multiplier for each in handover.clients}
    assert handover.epsilon == pytest.approx(found.chosen.guarantee.epsilon, rel=0.01)


def test_the_command_repeats_a_finished_search_without_work(searched, leaking, cia, monkeypatch):
    found, _ = searched
    monkeypatch.setattr("cia_cli.federation.train.simulate", pytest.fail)
    command = "protect", leaking, "--trust", "--trials", 5, "--out", found.folder, "--limit"
    said = cia.ok(*command, "server.tpr=0.12").stdout
    assert "is within server.tpr=0.12" in said
    assert ("today's attacks alone" in said) == (found.chosen.rests_on == "attacks")
    keys = cia.json(*command, "server.tpr=0.12").keys()
    assert keys >= {"chosen", "undefended", "trials", "profile", "report"}
    assert "with other limits" in cia.refusal(*command, "server.tpr=0.2")


def test_where_nothing_meets_the_limit_the_nearest_is_named(leaking, cia):
    weak = {"dp-sgd.epsilon": 1e4, "client-noise.noise": 1e-6}
    ranges = [word for key, n in weak.items() for word in ("--range", f"defence.{key}={n}")]
    asked = "protect", leaking, "--trust", "--limit", "server.auc=0.58", "--trials", 1, *ranges
    result = cia(*asked, "--range", "training.batch_size=16", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["chosen"], found["profile"]) == (3, None, None)
    assert found["nearest"]["leakage"]["server.auc"]["value"] > 0.58
    assert found["trials"][0]["settings"]["training.batch_size"] == 16
    assert "Nothing that was tried" in cia(*asked, "--range", "training.batch_size=16").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--limit server.tpr=0.01", "even a guess reaches 0.01"),
        ("--limit server.auc=0.5", "even a guess reaches 0.5"),
        ("--limit server.source=0.4", "even a guess reaches 0.5"),
        ("--limit server.tpr=0.02", "even where nothing leaks"),
        ("--limit server.tpr@0.001=0.1", "takes 999 non-members"),
        ("--limit model.source=0.9", "only the server"),
        ("--limit participant.property=0.6", "has no property"),
        ("--limit server.trp=0.1", "Did you mean 'tpr'"),
        ("--limit accuracy=0.8", "needs a limit on the leak"),
        ("--limit server.tpr=0.2 --limit acuracy=0.8", "Did you mean 'accuracy'"),
        ("--limit server.tpr=0.2 --limit site.accuracy=0.5", "have no sites"),
        ("--limit epsilon=2 --range defence.dp-sgd.epsilon=4:8", "lies above its limit"),
        ("--limit server.tpr=0.2 --metric r2", "Unknown metric 'r2'"),
        ("--limit server.tpr=0.2 --range training.batch=4:8", "training.batch_size"),
        ("--limit server.tpr=0.2 --range training.batch_size=8:4", "is empty"),
        ("--limit server.tpr=0.2 --range training.batch_size=many", "gives no numbers"),
        ("--limit server.tpr=0.2 --trials 0", "1 to 1,000 trials"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(leaking, cia, flags, message):
    assert message in cia.refusal("protect", leaking, "--trust", *flags.split())
    assert not Path("runs").exists()


def test_a_run_without_its_data_or_its_code_is_refused(run, data, leaking, cia):
    assert "--trust" in cia.refusal("protect", leaking, "--limit", "server.tpr=0.5")
    assert "takes 99 non-members" in cia.refusal("protect", run, "--limit", "server.tpr=0.5")
    few = cia_cli.train(run, settings={"split.members": 0.8}, out="few").run
    assert "needs 130 non-members" in cia.refusal("protect", few, "--limit", "server.auc=0.9")
    data.unlink()
    assert "no longer at" in cia.refusal("protect", run, "--limit", "server.auc=0.9")
