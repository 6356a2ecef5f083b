"""Whatever stops a command, repeating it ends with the uninterrupted result.

A forked child runs the command, and the fault strikes at the n-th time that it touches its folder.
Every state that the disk can be left in lies just before one of those moments.
"""

import errno
import json
import os
import random
import signal
import sys
from pathlib import Path

import pytest

from cia_cli.training import trainer
from tests.diffusion import small
from tests.samples import QUICK, flags, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
JOBS = ("training", "shadows", "sweep", "calibration")


def command_of(job, data):
    training = ["--data", data, *flags(QUICK), "--out", "out/run"]
    if job == "training":
        return ["fl", "train", *training, "--resume", "--set", "runtime.workers=2"]
    if job == "shadows":
        return ["audit", *training, "--resume", "--only", "lira", "--set", "shadows.count=3"]
    if job == "sweep":
        cells = ["--set", "sweep.seeds=[0,1]", "--set", 'sweep.only=["loss"]']
        return ["sweep", "--profile", "digits", *training, *cells]
    if not Path("pictures").exists():
        small.write_pictures("pictures", 20)
    asked = ["--model", small.model(), "--non-members", "pictures", "--method", "pia"]
    return ["t2i", "calibrate", *asked, "--out", "out/run"]


def outcome(job):
    if job == "calibration":
        stored = json.loads(Path("out/run/calibration.json").read_text())["non_members"]
        return [each["evidence"]["pia"]["score"] for each in stored]
    audits = [
        json.loads(each.read_text())["adversaries"] for each in Path("out").rglob("audit.json")
    ]
    files = snapshot(Path("out"), "**/rounds/*/[!.]*") | snapshot(Path("out"), "**/sweep.csv")
    return files, audits


def uninterrupted(cia, command, job):
    cia.ok(*command)
    expected = outcome(job)
    Path("out").rename("whole")
    # The pictures that are left are batched otherwise, which moves the last digits.
    return pytest.approx(expected, rel=1e-4) if job == "calibration" else expected


def start(cia, command, moment=None, fault=None):
    """Starts the command in a child, and gives a function that waits for its end."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)

        def wait():
            with os.fdopen(reading) as pipe:
                said = json.loads(pipe.read() or "{}")
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), said

        return wait
    moments, own = [], os.getpid()

    def strike(event, arguments):
        touches = event in ("open", "os.rename", "os.mkdir") and os.getpid() == own
        if touches and "out" in Path(str(arguments[0])).parts:
            moments.append(event)
            if len(moments) == moment:
                fault()

    code = 99
    try:
        # A shell starts its background jobs deaf to Ctrl-C.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(strike)
        result = cia(*command)
        os.write(writing, json.dumps({"moments": moments, "errors": result.stderr}).encode())
        code = result.exit_code
    finally:
        os._exit(code)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def _in_one_folder(monkeypatch):
    monkeypatch.setenv("CIA_RUNS", "out")
    monkeypatch.setattr(trainer, "_WORTH_A_FORK", 0)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_faults_at_random_moments(cia, data, job):
    command, rng = command_of(job, data), random.Random(job)
    expected = uninterrupted(cia, command, job)
    moments = start(cia, command)()[1]["moments"]
    renames = [place for place, event in enumerate(moments, start=1) if event == "os.rename"]
    faults = [(moment, kill, -9, "") for moment in rng.sample(range(1, len(moments) + 1), 3)]
    faults.append((rng.choice(renames), interrupt, 130, "Interrupted"))
    faults.append((rng.choice(renames[1:]), fill_the_disk, 2, "space"))
    for number, (moment, fault, code, words) in enumerate(faults):
        Path("out").rename(f"before-{number}")
        ended, said = start(cia, command, moment, fault)()
        assert (ended, words in said.get("errors", "")) == (code, True), (moment, said)
        cia.ok(*command)
        assert outcome(job) == expected, moment


@pytest.mark.parametrize("job", JOBS)
def test_two_commands_at_once(cia, data, job):
    command = command_of(job, data)
    expected = uninterrupted(cia, command, job)
    for code, said in [wait() for wait in [start(cia, command), start(cia, command)]]:
        refused = any(words in said["errors"] for words in ("Another command", "is taken"))
        assert code == 0 or (code, refused) == (2, True), said["errors"]
    assert outcome(job) == expected
