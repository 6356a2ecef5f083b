"""The commands on a pseudo-terminal of 80 columns."""

import os
import pty
import signal

import pytest

from cia_cli.commands.main import main
from tests.forking import forked
from tests.samples import QUICK, flags


@pytest.fixture(autouse=True)
def _terminal_of_80_columns(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "LINES": "40"}.items():
        monkeypatch.setenv(name, value)


def on_terminal(*arguments, interrupt_at=None):
    screen, terminal = pty.openpty()
    process = forked(main, *arguments, output=terminal)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as reader:
        try:
            while chunk := reader.read(4096):
                shown += chunk
                if interrupt_at and interrupt_at.encode() in shown:
                    os.kill(process.pid, signal.SIGINT)
                    interrupt_at = None
        except OSError:
            pass  # Linux ends a closed terminal with an error.
    process.join()
    return process.exitcode, shown.decode()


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
