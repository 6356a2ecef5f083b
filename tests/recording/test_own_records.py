import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from safetensors.torch import save_file

from cia_cli import Recorder
from cia_cli.core.cache import Cache
from tests.recording.loop import MEMBERS, SITES, TABLE, federate, write
from tests.user_models import reference

MODEL = ["--model", reference("wide")]
QUICK = ["--only", "loss,trajectory,trajectory-aggregate,trajectory-participant"]
SETS = ["--members", "members.csv", "--non-members", "others.csv"]
SITED = [*SETS, "--client-column", "site"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    model = federate(Recorder(folder / "run", model=reference("wide")))
    save_file(model.state_dict(), folder / "model.safetensors")
    write(folder / "members.csv", range(MEMBERS))
    write(folder / "others.csv", range(MEMBERS, 1170))
    return folder


@pytest.fixture(autouse=True)
def _copied(recorded, tmp_path, monkeypatch):
    """The copies share one cache, as its keys are the content."""
    shutil.copytree(recorded, tmp_path, dirs_exist_ok=True)
    shared, path_of = Cache(recorded.with_name("own-records-cache")), Cache._path
    shared.folder.mkdir(exist_ok=True)
    monkeypatch.setattr(Cache, "_path", lambda _, key: path_of(shared, key))


def verdicts(document):
    return [adversary["verdict"] for adversary in document["adversaries"]]


@pytest.mark.slow
def test_recorded_run_is_audited_whole(cia):
    document = cia.json("audit", "run", *MODEL, *SITED, "--set", "shadows.count=2")
    server = document["adversaries"][3]
    assert verdicts(document) == ["leak"] * 4
    assert server["strongest"]["auc"]["low"] > 0.8
    assert server["source"]["accuracy"]["low"] > 0.8
    assert {site["name"] for site in server["breakdown"]["by_client"] if site["fpr"]} == set(SITES)
    assert not document["blind"]["sets_differ"]
    assert document["skipped"] == []
    assert str(Path.cwd()) not in Path(document["report"]).read_text("utf-8")

    # The records are remembered, but the code is not trusted for that.
    attack = ["attack", "chain", "--mia", "loss", "--run", "run"]
    assert "would run it" in cia.refusal(*attack)
    assert cia.json(*attack, "--trust")["counts"] == server["counts"]


def test_it_is_at_chance_when_the_members_are_none(cia):
    write("members.csv", range(MEMBERS, 700))
    write("others.csv", range(700, 1200))
    document = cia.json("audit", "run", *MODEL, *SITED, *QUICK)
    assert verdicts(document) == ["no evidence"] * 4


def test_one_site_needs_only_its_own_data(cia):
    write("members.csv", range(1, MEMBERS, 3), TABLE.drop_columns("site"))
    write("others.csv", range(MEMBERS + 1, 1200, 3), TABLE.drop_columns("site"))
    document = cia.json("audit", "run", *MODEL, *SETS, "--site", "south", *QUICK)
    assert (verdicts(document), document["participant"]) == (["leak"] * 4, "north")
    assert document["adversaries"][3]["source"]["accuracy"]["low"] > 0.7
    assert "1 of the 3 clients" in str(document["warnings"])

    document = cia.json("audit", "run", *MODEL, *SETS, *QUICK)
    assert verdicts(document) == ["leak", "not tested", "leak", "leak"]
    assert document["adversaries"][3]["source"] == "not tested"


@pytest.mark.slow
def test_wrong_preprocessing_gets_no_verdict(cia):
    Path("wrong.py").write_text("def backwards(row): return list(row.values())[::-1]")
    asked = ["audit", "run", *MODEL, *SITED, "--preprocess", "wrong.py:backwards", *QUICK]
    assert "the one recorded is 80.0%" in cia.refusal(
        "audit", "run", *MODEL, *SITED, "--accuracy", 0.8
    )
    federate(Recorder("silent"), reports=False)
    for run in ("run", "silent"):
        assert "no verdict is given" in cia.refusal(asked[0], run, *asked[2:])
        assert not Path(run, "report.html").exists()
    assert "No accuracy was recorded" in str(
        cia.json("audit", "silent", *MODEL, *SITED, *QUICK)["warnings"]
    )


def test_sets_that_differ_in_source_and_copies_are_reported(cia):
    shifted = TABLE.set_column(23, "x23", pc.add(TABLE["x23"], 3))
    write("others.csv", range(MEMBERS, 1200), shifted)
    document = cia.json("audit", "run", *MODEL, *SITED, "--only", "loss")
    assert document["blind"]["auc"]["low"] > 0.7
    assert "differ in source" in Path(document["report"]).read_text("utf-8")

    write("others.csv", range(MEMBERS - 30, 1200))
    document = cia.json("audit", "run", *MODEL, *SITED, "--only", "loss")
    assert "are copies of members" in str(document["warnings"])


@pytest.mark.slow
def test_records_of_unknown_membership_get_p_values(cia):
    write("asked.csv", [*range(30), *range(1170, 1200)])
    asked = ["audit", "run", *MODEL, *SITED, *QUICK, "--records", "asked.csv"]
    unknown = cia.json(*asked)["unknown"]
    p_values = np.array([each["p_value"] for each in unknown["records"]])
    assert np.median(p_values[:30]) < 0.1 < 0.25 < np.median(p_values[30:])
    rows = list(csv.DictReader(Path(unknown["file"]).read_text().splitlines()))
    assert [float(row["p_value"]) for row in rows] == p_values.tolist()
    assert {row["guess"] for row in rows} <= {"", "north", "south", "'=west"}
    assert json.loads(Path("run/audit.json").read_text())["unknown"]["records"] == []
    assert "p-value" in cia.ok(*asked).stdout


def test_weights_alone_give_the_figures_of_the_runs_final_model(cia):
    asked = [*MODEL, *SITED, "--only", "loss"]
    document = cia.json("audit", "--weights", "model.safetensors", *asked)
    assert verdicts(document) == ["leak", "not tested", "not tested", "not tested"]
    of_run = cia.json("audit", "run", *asked)
    assert document["adversaries"][0]["strongest"] == of_run["adversaries"][0]["strongest"]


def test_of_a_source_with_two_parts_only_the_training_part_is_members(cia):
    Path("both").mkdir()
    shutil.copy("members.csv", "both/train.csv")
    shutil.copy("others.csv", "both/test.csv")
    asked = ["audit", "run", *MODEL, "--client-column", "site", "--only", "loss"]
    together = cia.json(*asked, "--members", "both", "--non-members", "both")
    assert together["adversaries"] == cia.json(*asked, *SETS)["adversaries"]


def test_members_that_are_fed_wrongly_get_no_verdict(cia):
    swapped = ["--members", "others.csv", "--non-members", "members.csv", "--client-column", "site"]
    federate(Recorder("silent"), reports=False)
    assert "not swapped" in cia.refusal("audit", "silent", *MODEL, *swapped)


def test_gate_does_not_pass_on_an_incomplete_recording(cia):
    recorder = Recorder("broken")
    federate(recorder, rounds=1)
    recorder.start_round(None)
    recorder.close()
    result = cia("audit", "broken", *MODEL, *SITED, "--only", "loss", "--fail-above", "model.auc=1")
    assert (result.exit_code, "the recording is incomplete" in result.stdout) == (3, True)


def test_pickled_weights_are_never_opened(cia):
    torch.save({}, "model.pt")
    assert "is a pickle" in cia.refusal("audit", "--weights", "model.pt", *MODEL, *SETS)


def test_recording_without_updates_has_no_servers_view(cia):
    federate(Recorder("hidden"), seen=lambda site, model: None)
    document = cia.json("audit", "hidden", *MODEL, *SITED, *QUICK)
    assert verdicts(document) == ["leak", "not tested", "leak", "not tested"]


def test_simulated_run_takes_records_of_ones_own(cia, memorised_run):
    shutil.copytree(memorised_run, "simulated")
    write("members.csv", range(600, 900))
    document = cia.json("audit", "simulated", *SETS, "--only", "loss", "--records", "members.csv")
    assert (document["adversaries"][0]["counts"]["members"], document["unknown"]["count"]) == (
        150,
        300,
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", *MODEL], "--members is missing"),
        (["run", *MODEL, *SETS[:2]], "--non-members is missing"),
        (["run", *SITED], "would run it"),
        (["run", *SITED, "--model", reference("with_dropout")], "do not fit the model"),
        (["run", *MODEL, *SETS], "column 'site' .* holds text"),
        (["run", *MODEL, *SITED, "--site", "nord"], "Did you mean 'north'"),
        (["run", *MODEL, *SITED, "--clients", 3], "this run was recorded"),
        (["--weights", "model.safetensors", *SITED], "does not say what model"),
        (SITED, "none is named"),
    ],
)
def test_what_is_missing_is_named(cia, arguments, words):
    assert re.search(words, cia.refusal("audit", *arguments))
    assert not list(Path().glob("runs/*"))
