"""The commands on a pseudo-terminal of 80 columns."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.samples import QUICK, flags


def on_terminal(*arguments, interrupt_at=None):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "cia_cli", *map(str, arguments)],
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "40"},
        # A test runner in the background passes on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as reader:
        try:
            while chunk := reader.read(4096):
                shown += chunk
                if interrupt_at and interrupt_at.encode() in shown:
                    process.send_signal(signal.SIGINT)
                    interrupt_at = None
        except OSError:
            pass  # Linux ends a closed terminal with an error.
    return process.wait(), shown.decode()


@pytest.mark.slow
def test_training_is_live_and_ctrl_c_leaves_a_run_to_resume(cia, data):
    command = ["fl", "train", "--data", data, *flags(QUICK), "--rounds", 40]
    code, shown = on_terminal(*command, interrupt_at="Time left")
    assert code == 130
    assert "--resume" in shown
    assert "Traceback" not in shown
    assert len(cia.json("fl", "train", "--resume")["rounds"]) == 40


def test_chain_shows_precision_while_the_source_attack_runs(run):
    code, shown = on_terminal("attack", "chain", "--mia", "loss", "--run", run)
    assert code == 0
    assert shown.count("TPR") > 1
    assert shown.index("is naming the clients") < shown.index("From the label alone")
