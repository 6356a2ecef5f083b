import pytest

from tests.promises.pins import USER, Bench


@pytest.fixture(autouse=True)
def _users_code(monkeypatch):
    monkeypatch.syspath_prepend(USER)


@pytest.fixture
def forgetting(cia):
    """Any command forgets the plugin files and the code that were named before it."""
    yield
    cia.ok("profiles", "digits")


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))
