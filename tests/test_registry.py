import re
from pathlib import Path

import pytest

import cia_cli
from cia_cli import plugin
from cia_cli.registry import installed

ROOT = Path(__file__).parents[1]
CLASHING = """
from cia_cli.plugin import MembershipAttack, hookimpl

@hookimpl
def register_attacks():
    return [MembershipAttack(name="grad", version="1", summary="", paper="", code=print)]
"""


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Puts a module and its entry point where Python finds installed packages."""

    def add(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[cia]\n{module} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        installed.cache_clear()

    yield add
    installed.cache_clear()


def test_the_documented_plugin_is_found_and_runs_in_the_chain(cia, memorised_run, install_package):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    install_package("cia_confidence", example[1])
    assert "confidence" in cia.ok("plugins").stdout
    option = ["--set", "membership.confidence.temperature=2"]
    document = cia.json("attack", "chain", "--mia", "confidence", "--run", memorised_run, *option)
    assert document["plugins"][0]["options"] == {"temperature": 2}
    assert document["mia"]["auc"]["low"] > 0.5


def test_broken_and_clashing_plugins_are_named_and_the_others_stay(cia, install_package):
    install_package("broken_plugin", "raise RuntimeError('no licence')")
    install_package("clashing_plugin", CLASHING)
    document = cia.json("plugins")
    names = {each["name"] for each in document["plugins"] if each["kind"] == "membership"}
    assert "loss" in names
    assert "grad" not in names
    assert "broken_plugin" in document["problems"][0]
    assert "clashing_plugin" in cia.refusal("attack", "mia", "--method", "grad")


@pytest.mark.parametrize("module", [cia_cli, plugin])
def test_public_names_resolve(module):
    assert all(getattr(module, name) for name in module.__all__)
    assert not hasattr(module, "anything_else")


def files_with(pattern, folder):
    paths = (ROOT / folder).rglob("*.py")
    return {p.relative_to(ROOT).as_posix() for p in paths if re.search(pattern, p.read_text())}


def test_each_layer_keeps_to_its_imports():
    assert not files_with(r"cia_plugins", "cia_cli")
    assert not files_with(r"(from|import) cia_cli(?!\.plugin |\.t2i )", "plugins")
    assert files_with(r"\bcuda\b", "cia_cli") == {"cia_cli/runtime.py"}
    assert {Path(f).parent.name for f in files_with(r"(from|import) rich", "cia_cli")} == {
        "display"
    }
