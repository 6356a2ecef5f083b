import json
import re
from pathlib import Path

import pytest

import cia_cli
from cia_cli import plugin
from cia_cli.schema.registry import _discovered, installed
from cia_cli.schema.specs import MembershipAttack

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
        _discovered.cache_clear()

    yield add
    _discovered.cache_clear()


def test_broken_and_clashing_plugins_are_named_and_the_others_stay(cia, install_package):
    install_package("broken_plugin", "raise RuntimeError('no licence')")
    install_package("clashing_plugin", CLASHING)
    document = cia.json("plugins")
    names = {each["name"] for each in document["plugins"] if each["kind"] == "membership"}
    assert "loss" in names
    assert installed().find(MembershipAttack, "grad").paper.startswith("Nasr")
    assert "broken_plugin" in document["problems"][0]
    assert "'grad' of clashing_plugin is left out" in document["problems"][1]
    assert "broken_plugin" in cia.refusal("attack", "mia", "--method", "licensed")


def test_an_attack_of_a_kind_that_nobody_registers_is_named(cia, install_package):
    source = CLASHING.replace("MembershipAttack", "Spec").replace('"grad"', '"orphan"')
    install_package("kindless_plugin", source)
    (problem,) = cia.json("plugins")["problems"]
    assert "'orphan' of kindless_plugin is left out: no plugin registers its kind" in problem


def test_plugin_files_that_are_faulty_are_named_and_the_others_run(cia, run):
    example = (ROOT / "examples/plugin/cia_confidence.py").read_text()
    returned = "return log_softmax(logits / options.temperature, axis=1).max(axis=1)"
    files = {"sound": example, "empty": "", "exits": "raise SystemExit", "syntax": "def"}
    for name, body in (
        ("nan", "logits[:, 0] * float('nan')"),
        ("shape", "logits"),
        ("text", "'no'"),
    ):
        files[name] = example.replace('"confidence"', f'"{name}"').replace(
            returned, f"return {body}"
        )
    files["twin"] = files["other_twin"] = example.replace('"confidence"', '"twin"')
    for name, source in files.items():
        Path(f"{name}.py").write_text(source)
    given = [word for name in files for word in ("--plugin", f"{name}.py")]
    result = cia("audit", run, *given, "--only", "loss,confidence,nan,shape,text", "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == 1
    assert [each["method"] for each in document["adversaries"][0]["tried"]] == [
        "loss",
        "confidence",
    ]
    reasons = " ".join(each["reason"] for each in document["skipped"] if each["failed"])
    for words in ("empty.py", "exits.py", "syntax.py", "'twin'", "'nan'", "'shape'", "'text'"):
        assert words in reasons
    assert "Salem" not in cia.ok("plugins").stdout
    assert "Salem" in cia.ok("--plugin", "sound.py", "plugins").stdout


@pytest.mark.parametrize("module", [cia_cli, plugin])
def test_public_names_resolve(module):
    assert all(getattr(module, name) for name in module.__all__)
    assert not hasattr(module, "anything_else")


def files_with(pattern, folder):
    paths = (ROOT / folder).rglob("*.py")
    return {p.relative_to(ROOT).as_posix() for p in paths if re.search(pattern, p.read_text())}


def test_only_the_runtime_knows_the_device():
    assert files_with(r"\bcuda\b", "cia_cli") == {"cia_cli/base/runtime.py"}
