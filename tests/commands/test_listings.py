import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cia_cli import InputError
from cia_cli.schema.profile import load_profile

LOADED = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"


@pytest.mark.parametrize(
    "command", ["--help", "plugins", "profiles", "runs", "attack chain --help", "audit --help"]
)
def test_light_commands_import_no_torch(command):
    program = f"{LOADED}; import cia_cli.__main__"
    output = subprocess.check_output([sys.executable, "-c", program, *command.split()], text=True)
    assert output.splitlines()[-1] == "False"


def test_plugins_lists_the_built_ins_with_their_options(cia):
    document = cia.json("plugins")
    plugins = {(each["kind"], each["name"]): each for each in document["plugins"]}
    assert plugins["membership", "prediction"]["options"]["hidden"] == 64
    assert (plugins["membership", "loss"]["view"], plugins["source", "loss"]["view"]) == (
        "model",
        "server",
    )
    assert document["problems"] == []
    assert "sequential" in cia.ok("plugins").stdout


def test_profiles_lists_the_shipped_ones(cia):
    names = [each["name"] for each in cia.json("profiles")["profiles"]]
    assert {"digits", "cifar10", "cifar10-k100"} <= set(names)
    assert "Did you mean 'digits'" in cia.refusal("profiles", "digit")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_printed_profile_loads_as_the_shipped_one(cia, encoding, newline):
    Path("mine.toml").write_text(cia.ok("profiles", "cifar10").stdout, encoding, newline=newline)
    assert load_profile("mine.toml", {}) == load_profile("cifar10", {})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[federation\n", "not TOML.*line 1"),
        ("seed = 1".encode("utf-16"), "not TOML in UTF-8"),
        (b"[federatoin]\nalpha = 1", "Did you mean 'federation'"),
        (b"federation = 3", "'federation' cannot be 3"),
    ],
)
def test_bad_profile_names_its_fault(content, words):
    Path("bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=words):
        load_profile("bad.toml", {})


def test_runs_live_under_cia_runs(cia, run, tmp_path, monkeypatch):
    assert "no runs yet" in cia.ok("runs").stdout
    monkeypatch.setenv("CIA_RUNS", str(tmp_path))
    (entry,) = cia.json("runs")["runs"]
    assert (entry["run"], entry["state"], entry["rounds"]) == (str(run), "complete", 3)


def test_names_survive_an_output_that_is_not_utf_8(run, tmp_path):
    run.rename(tmp_path / "Zoë")
    environment = os.environ | {"CIA_RUNS": str(tmp_path), "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "cia_cli", "runs"]
    assert b"Zo\\xeb" in subprocess.check_output(command, env=environment)
    document = json.loads(subprocess.check_output([*command, "--json"], env=environment))
    assert document["runs"][0]["run"].endswith("Zoë")
