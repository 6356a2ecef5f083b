"""The package, installed outside the checkout, runs the main job with its plugins and profiles."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def output_of(*command, cwd=None):
    return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for package in ("cia_cli", "plugins", "profiles"):
        shutil.copytree(ROOT / package, folder / package)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, folder)
    return folder


def wheel(source):
    output_of(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        output_of("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_package_runs_the_main_job(source, tmp_path, package):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/*/site-packages")
    # The dependencies are borrowed. A path file does not bring the editable install along.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", *OFFLINE, "--ignore-installed", package(source)]
    output_of(home / "bin/python", *PIP[1:], *install)
    shutil.rmtree(source)

    packages = {path.name for path in site.iterdir() if not path.suffix}
    assert packages == {"cia_cli", "cia_plugins", "cia_profiles"}
    cia, method = home / "bin/cia", "grad"
    if package is wheel:
        example = shutil.copytree(ROOT / "examples/plugin", tmp_path / "example")
        output_of(home / "bin/python", *PIP[1:], "install", *OFFLINE, example)
        shutil.rmtree(example)
        method = "confidence"
        assert method in output_of(cia, "plugins")
    else:
        assert "digits" in output_of(cia, "profiles")
        assert "trajectory" in output_of(cia, "plugins")
        return
    quick = ["--rounds", 1, "--local-epochs", 1]
    audit = json.loads(output_of(cia, "audit", *quick, "--only", method, "--json"))
    assert audit["adversaries"][0]["strongest"]["method"] == method
    chain = json.loads(output_of(cia, "attack", "chain", "--mia", method, "--fpr", 0.1, "--json"))
    assert (chain["run"], chain["mia"]["method"]) == (audit["run"], method)
    assert chain["counts"]["clients"] == 5
    assert "<style>body" in Path(audit["report"]).read_text("utf-8")
