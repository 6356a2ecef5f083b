import json
import shutil
import stat
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from cia_cli.base.files import sole_writer
from cia_cli.base.hashing import derive_rng
from cia_cli.commands.main import main
from cia_cli.runs.reader import Run
from tests.forking import forked
from tests.samples import QUICK, flags, noisy_table, save, snapshot


@pytest.fixture
def command(data):
    return ["fl", "train", "--data", str(data), *flags(QUICK)]


def test_document_has_the_contracts_keys(cia, command):
    document = cia.json(*command)
    assert Path(document["run"]).parent == Path("runs")
    for name in ("train_accuracy", "test_accuracy"):
        assert document[name]["low"] < document[name]["value"] < document[name]["high"]
    assert [each["round"] for each in document["rounds"]] == [1, 2, 3]


def test_run_is_private_ignored_by_git_and_holds_no_pickle(run):
    assert stat.S_IMODE(run.stat().st_mode) == 0o700
    assert (run / ".gitignore").read_text() == "*\n"
    assert {Path(name).suffix for name in snapshot(run)} == {
        "",
        ".json",
        ".parquet",
        ".safetensors",
    }


@pytest.mark.slow
def test_resume_after_kill_9_ends_with_the_uninterrupted_weights(cia, command, tmp_path):
    command += ["--rounds", "40", "--set", "federation.fraction=0.7"]
    cia.ok(*command, "--out", "whole")
    process = forked(main, *command, "--out", "runs/killed")
    killed = tmp_path / "runs" / "killed"
    while not (killed / "rounds" / "0003").exists():
        assert process.is_alive()
        time.sleep(0.001)
    process.kill()
    process.join()

    assert "unfinished" in cia.refusal("attack", "mia", "--method", "loss", "--run", killed)
    cia.ok("fl", "train", "--resume")
    assert snapshot(killed, "rounds/*/*") == snapshot(tmp_path / "whole", "rounds/*/*")
    assert len(Run.open(killed).markers) == 40


@pytest.mark.parametrize(
    "victim",
    ["rounds/0002/update-0001.safetensors", "rounds/0001/round.json", "records.parquet"],
)
def test_resume_repairs_a_truncated_run(cia, run, victim):
    whole = snapshot(run)
    (run / victim).write_bytes(whole[victim][:50])
    message = cia.refusal("attack", "sia", "--run", run)
    assert victim in message
    assert "--resume" in message
    cia.ok("fl", "train", "--resume", "--out", run)
    assert snapshot(run) == whole


def test_resume_refuses_other_settings_and_takes_the_same_ones(cia, command, run):
    before = snapshot(run)
    assert "alpha" in cia.refusal(*command, "--resume", "--out", run, "--alpha", 7)
    cia.ok(*command, "--resume", "--out", run)
    assert snapshot(run) == before


def test_resume_starts_a_command_that_was_killed_before_it_wrote(cia, command):
    assert "no unfinished run" in cia.refusal("fl", "train", "--resume")
    assert "no run at" in cia.refusal("fl", "train", "--resume", "--out", "new")
    on_cpu = ["--set", "runtime.device=cpu"]
    assert "no run at" in cia.refusal("fl", "train", "--resume", "--out", "new", *on_cpu)
    assert cia.json(*command, "--resume", "--out", "new")["run"] == "new"


def test_second_writer_is_refused(cia, run):
    with sole_writer(run):
        assert "Another command" in cia.refusal("fl", "train", "--resume", "--out", run)


def test_order_of_the_rows_changes_no_weight_and_the_seed_does(cia, command, tmp_path):
    shuffled = noisy_table().take(np.random.default_rng(0).permutation(400))
    cia.ok(*command, "--out", "a")
    cia.ok(*command, "--out", "b", "--data", save(shuffled, tmp_path / "shuffled.parquet"))
    cia.ok(*command, "--out", "c", "--seed", 1)
    a, b, c = (snapshot(tmp_path / name, "rounds/*/*") for name in "abc")
    assert a == b != c


def test_keep_updates_stores_each_clients_last_ones(cia, command):
    partial = {"federation.fraction": 0.4, "storage.keep_updates": 2, "federation.rounds": 12}
    rounds = Run.open(Path(cia.json(*command, *flags(partial))["run"])).rounds()
    for client in "012":
        trained = [round.number for round in rounds if client in round.participants]
        kept = [round.number for round in rounds if client in (u.client for u in round.updates)]
        assert kept == trained[-2:]


def test_records_of_clients_that_never_train_are_not_members(cia, command):
    few = {"federation.clients": 10, "federation.fraction": 0.1, "federation.rounds": 2}
    result = cia.ok(*command, *flags(few), "--json")
    run = Run.open(Path(json.loads(result.stdout)["run"]))
    truth = run.truth()
    assert "left out" in result.stderr
    assert truth.member.sum() == sum(
        {u.client: u.count for m in run.markers for u in m.updates}.values()
    )
    assert truth.member.sum() + len(truth.rows("unused")) == 112


def test_copies_of_members_among_the_test_records_get_a_warning(cia, command, tmp_path):
    doubled = save(pa.concat_tables([noisy_table(200)] * 2), tmp_path / "doubled.parquet")
    assert "copies of members" in cia.ok(*command, "--data", doubled).stderr
    assert "copies of members" in cia.json("attack", "mia", "--method", "loss")["warnings"][0]
    assert "copies of members" not in cia.ok(*command).output


def test_model_that_learnt_nothing_gets_a_warning(cia, command):
    assert "no better" in cia.ok(*command, "--set", "training.learning_rate=1e-9").stdout
    assert "no better" in cia.ok("attack", "sia").stdout
    assert cia.json(*command, "--local-epochs", 20)["warnings"] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--clients", 113], ["more clients (113) than records", "--clients 112"]),
        (["--clients", 0], ["federation.clients", "greater than or equal to 1"]),
        (["--alpha", 0], ["federation.alpha", "greater than 0"]),
        (["--alpha", -1], ["federation.alpha", "greater than 0"]),
        (["--alpha", "nan"], ["federation.alpha", "finite"]),
        (["--profile", "cifar1"], ["Unknown profile", "Did you mean 'cifar10'"]),
        (["--model", "cnm"], ["Unknown model", "Did you mean 'cnn'"]),
        (["--model", "cnn"], ["takes pictures", "--model mlp"]),
        (["--data", "minst"], ["neither a file", "Did you mean 'mnist'"]),
        (["--data", "~nobody-at-all/x"], ["neither a file"]),
        (["--set", "federation.aplha=1"], ["Did you mean 'federation.alpha'"]),
        (["--set", "membership.gard.x=1"], ["Did you mean 'grad'"]),
        (["--set", "membership.prediction.hiden=1"], ["'membership.prediction.hidden'"]),
        (["--set", "federation"], ["section.key=value"]),
        (["--set", "description.x=1"], ["is a value"]),
        (["--set", "seed.x=1"], ["'seed' cannot be", "integer"]),
        (["--set", "split.members=1.5"], ["split.members", "a share between 0 and 1"]),
        (["--set", "split.members=9000"], ["0 for the server", "split.members"]),
        (["--set", "data.client_column=x0"], ["--client-column"]),
        (["--client-column", "x0"], ["federation.clients has no effect"]),
        (["--set", "federation.partition=iid", "--alpha", 1], ["federation.alpha has no effect"]),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cia, command, arguments, words):
    message = cia.refusal(*command, *arguments)
    assert all(word in message for word in words), message
    assert not Path("runs").exists()


@pytest.mark.parametrize("taken", ["run", "data.parquet", "."])
def test_taken_out_is_refused_and_left_alone(cia, command, run, tmp_path, taken):
    before = snapshot(tmp_path)
    assert "is taken" in cia.refusal(*command, "--out", taken)
    assert snapshot(tmp_path) == before


def test_too_little_disk_is_refused_and_the_estimate_holds(cia, command, run, monkeypatch):
    usage = shutil.disk_usage(".")
    needed = sum(map(len, snapshot(run).values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=needed))
    message = cia.refusal(*command)
    assert "Too little disk" in message
    assert "storage.keep_updates" in message
    assert not Path("runs").exists()


def test_divergence_stops_names_the_round_and_leaves_no_run_to_attack(cia, command):
    assert "diverged in round 1" in cia.refusal(*command, "--set", "training.learning_rate=1e4")
    assert "no complete run" in cia.refusal("attack", "sia")
    (entry,) = cia.json("runs")["runs"]
    assert entry["state"] == "diverged"
    assert "no unfinished run" in cia.refusal("fl", "train", "--resume")
    assert "diverged in round 1" in cia.refusal("attack", "sia", "--run", entry["run"])
    assert "diverged in round 1" in cia.refusal("fl", "train", "--resume", "--out", entry["run"])


@pytest.mark.parametrize("drawer", ["data.split", "federation.protocol"])
def test_resume_refuses_when_the_seed_draws_otherwise(cia, command, monkeypatch, drawer):
    cia.ok(*command, "--rounds", 8, "--set", "federation.fraction=0.7", "--out", "run")
    Path("run/rounds/0008/round.json").unlink()
    before = snapshot(Path("run"))
    monkeypatch.setattr(f"cia_cli.{drawer}.derive_rng", lambda *keys: derive_rng(1, *keys[1:]))
    assert "no longer gives its split" in cia.refusal("fl", "train", "--resume", "--out", "run")
    assert snapshot(Path("run")) == before


def test_resume_checks_the_data_that_a_profile_names(cia, tmp_path):
    for seed in (0, 1):
        source = save(noisy_table(seed=seed), tmp_path / f"{seed}.parquet")
        Path(f"{seed}.toml").write_text(f"data.source = '{source}'\nfederation.rounds = 1")
    cia.ok("fl", "train", "--profile", "0.toml", "--out", "run")
    assert "changed" in cia.refusal(
        "fl", "train", "--profile", "1.toml", "--out", "run", "--resume"
    )


def test_a_name_that_is_also_a_local_path_is_pointed_out(cia):
    Path("digits").mkdir()
    assert "--data ./digits" in cia.ok("fl", "train", "--rounds", 1, "--local-epochs", 1).stderr
