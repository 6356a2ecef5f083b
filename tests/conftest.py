import json
import os
from pathlib import Path

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from cia_cli.commands.main import app

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


class Cia:
    """Runs the command line in this process."""

    def __call__(self, *arguments):
        return CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)

    def ok(self, *arguments):
        result = self(*arguments)
        assert result.exit_code == 0, result.output
        return result

    def json(self, *arguments):
        return json.loads(self.ok(*arguments, "--json").stdout, parse_constant=pytest.fail)

    def refusal(self, *arguments):
        """The message of a command that must exit 2 and print nothing on stdout."""
        result = self(*arguments)
        assert (result.exit_code, result.stdout) == (2, ""), result.output
        return result.stderr


@pytest.fixture(scope="session")
def cia():
    return Cia()


@pytest.fixture(autouse=True)
def _temporary_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CIA_RUNS", raising=False)
    monkeypatch.setenv("CIA_DATA", str(tmp_path / "downloads"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CIA_TEST_DATA"):
        pytest.skip("CIA_TEST_DATA does not name a folder of real data")
    return Path(os.environ["CIA_TEST_DATA"])
