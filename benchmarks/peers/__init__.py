"""Other projects, each installed from PyPI into an environment of its own."""

import json
import os
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

import numpy as np

PACKAGES = {
    "flower": "flwr[simulation]",
    "pfl": "pfl",
    "art": "adversarial-robustness-toolbox",
    "sacroml": "sacroml",
    "memaudit": "memaudit",
    "trl": "trl",
}
_QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Ray probes outside addresses as it starts, so it gets a network of loopback alone.
_LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$0" "$@"']


def run_peer(name: str, work: dict, homes: Path) -> dict:
    script = Path(__file__).with_name(f"with_{name}.py")
    environment = os.environ | _QUIET | {"PYTHONPATH": str(script.parent)}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "work.npz"), **work)
        command = [*_LOOPBACK_ONLY * (name == "flower"), _python(name, homes), script, path]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-3000:]}")
    return json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])


def _python(name: str, homes: Path) -> Path:
    """It borrows this environment's torch, so that both sides run the same kernels."""
    home = homes.absolute() / name
    if not (home / "installed").exists():
        venv.create(home, with_pip=True)
        (site,) = home.glob("lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([home / "bin/pip", "install", "--quiet", PACKAGES[name]], check=True)
        (home / "installed").touch()
    return home / "bin/python"
