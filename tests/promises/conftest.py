from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _users_code(cia, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "user")
    yield
    # Any command forgets the plugin files and the code that were named before it.
    cia.ok("profiles", "digits")
