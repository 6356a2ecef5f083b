"""Two CPU processes on loopback, started by `accelerate launch`, against one process."""

import json
import shlex
import socket
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import main as accelerate_launch
from safetensors.torch import load_file

from tests.diffusion import small
from tests.forking import forked
from tests.samples import QUICK, flags, snapshot

# Notes which process does each piece of work.
PLUGIN = """
import os
import random
from pathlib import Path
from cia_cli.plugin import Defence, Safeguard, hookimpl

def jitter(record):
    return record + 0.1 * random.random()

class Signs(Safeguard):
    def prepare(self, network):
        Path(f"rank-{os.environ.get('RANK')}").touch()
        if Path("die").exists() and os.environ.get("RANK") == "1":
            os.kill(os.getpid(), 9)

@hookimpl
def register_defences():
    return [Defence(name="signs", version="1", summary="", paper="", code=lambda options: Signs())]
"""
# Several commands in one launch, since starting it takes longer than they do.
SCRIPT = """
import json, sys
from cia_cli.commands import main
app = main.app
main.app = lambda prog_name: [app(each, standalone_mode=False) for each in json.loads(sys.argv[1])]
main.main()
"""


@pytest.fixture
def launch(capfd, monkeypatch):
    """Gives the exit code, and what the processes printed."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        options = ["--multi_gpu", "--num_processes", 2, "--num_machines", 1]
        options += ["--mixed_precision", "no"]
        options += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
        launcher = forked(accelerate_launch, *options, *arguments)
        launcher.join(300)
        launcher.terminate()
        launcher.join()
        return launcher.exitcode, capfd.readouterr()

    return run


@pytest.fixture
def training(data):
    Path("signs.py").write_text(PLUGIN)
    recipe = {"optimiser": "adamw", "schedule": "cosine", "augment": "signs.py:jitter"}
    # Other processes do not have the tests' narrow model.
    settings = QUICK | {"model.name": "mlp", "defence.signs": {}}
    settings |= {f"training.{k}": v for k, v in recipe.items()}
    return ["--plugin", "signs.py", "--data", str(data), *flags(settings)]


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(cia, launch, training, monkeypatch):
    small.write_pictures("pictures", 20)
    model = str(small.model())

    def commands(out):
        sweep = f"--set sweep.seeds=[0,1,2] --set 'sweep.only=[\"loss\"]' --out {out}/sweep"
        t2i = [
            "--model",
            model,
            "--non-members",
            "pictures",
            "--method",
            "pia",
            "--out",
            f"{out}/calibration",
        ]
        return [
            [
                "audit",
                *training,
                "--only",
                "lira",
                "--set",
                "shadows.count=3",
                "--out",
                f"{out}/run",
            ],
            ["sweep", "--profile", "digits", *training, *shlex.split(sweep)],
            ["t2i", "calibrate", *t2i],
        ]

    Path("several.py").write_text(SCRIPT)
    monkeypatch.setenv("CIA_RUNS", "two")
    code, printed = launch("several.py", json.dumps(commands("two")))
    assert code == 0, printed.err
    assert printed.out.count("Verdict:") == 1
    assert sorted(each.name for each in Path().glob("rank-*")) == ["rank-0", "rank-1"]
    monkeypatch.setenv("CIA_RUNS", "one")
    for command in commands("one"):
        cia.ok(*command)

    assert snapshot(Path("two"), "**/rounds/**/*") == snapshot(Path("one"), "**/rounds/**/*") != {}
    # The cache's files also hold how long each entry took.
    one, two = (
        {file.name: load_file(file) for file in Path(out, "run/cache").iterdir()}
        for out in ("one", "two")
    )
    assert one
    torch.testing.assert_close(two, one, rtol=0, atol=0)
    tables = (
        Path(out, "sweep/sweep.csv").read_text().replace(f"{out}/", "") for out in ("one", "two")
    )
    assert next(tables) == next(tables)
    one, two = (
        [each["evidence"]["pia"]["score"] for each in json.loads(file.read_text())["non_members"]]
        for file in (Path(out, "calibration/calibration.json") for out in ("one", "two"))
    )
    assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.slow
def test_process_that_dies_ends_in_a_message_and_a_run_that_resumes(cia, launch, training):
    Path("die").touch()
    code, printed = launch("-m", "cia_cli", "fl", "train", *training, "--out", "broken")
    assert code != 0
    assert "A worker process died" in printed.err
    cia.ok("fl", "train", *training, "--out", "broken", "--resume")
    cia.ok("fl", "train", *training, "--out", "whole")
    assert snapshot(Path("broken"), "rounds/**/*") == snapshot(Path("whole"), "rounds/**/*")
