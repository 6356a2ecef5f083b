"""Reads the code and the commands out of the docs, so that the tests run what the pages say."""

import re
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def text(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def command_lines(block):
    return [line for line in block.replace("\\\n", " ").splitlines() if line.strip()]


def run_script(arguments, monkeypatch):
    """Returns the names that the script has set."""
    monkeypatch.setattr(sys, "argv", arguments)
    return runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
