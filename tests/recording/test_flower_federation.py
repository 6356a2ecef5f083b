"""The example app on a real SuperLink with three SuperNodes, on loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cia_cli.base.references import import_file

EXAMPLE = Path(__file__).parents[2] / "examples/flower"
federate = import_file(EXAMPLE / "federate.py")
BOTH = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from federate import federation

with federation() as run, ThreadPoolExecutor() as pool:
    list(pool.map(run, sys.argv[1:], (Path("with"), Path("without"))))
"""


def loopback_only():
    """Runs a command in a network namespace of its own, where the system allows one."""
    prefix = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    allowed = shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if allowed else []


@pytest.mark.slow
def test_five_lines_record_a_federation_without_changing_it(cia, monkeypatch):
    plain, added = shutil.copytree(EXAMPLE, Path("plain")), 0
    for file in plain.glob("digits_app/*_app.py"):
        lines = file.read_text().splitlines()
        kept = [line for line in lines if not line.endswith("# cia")]
        file.write_text("\n".join(kept))
        added += len(lines) - len(kept)
        assert "cia" not in file.read_text()
    assert added <= 5

    command = [*loopback_only(), sys.executable, "-c", BOTH, EXAMPLE, plain.absolute()]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(EXAMPLE)})
    recorded, unrecorded = (load_file(f"{out}/final.safetensors") for out in ("with", "without"))
    # Flower adds the replies up in the order of their arrival, which moves the last digit.
    torch.testing.assert_close(recorded, unrecorded, rtol=0, atol=1e-5)
    torch.testing.assert_close(
        load_file("with/run/rounds/0002/result.safetensors"), recorded, rtol=0, atol=0
    )

    monkeypatch.syspath_prepend(EXAMPLE)
    command = federate.__doc__.partition("cia ")[2].replace("\\\n", "").replace("OUT", "with")
    document = cia.json(*command.split(), "--set", "shadows.count=2")
    server = document["adversaries"][3]
    assert server["strongest"]["auc"]["low"] > 0.5
    assert [site["name"] for site in server["breakdown"]["by_client"]] == ["0", "1", "2"]
