"""The examples on real servers, on loopback: a SuperLink with three SuperNodes, and NVFlare's.

Each takes minutes, so without CIA_TEST_SERVERS=1 one app runs, and only as it is recorded.
"""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cia_cli.runs.reader import Run

EXAMPLES = Path(__file__).parents[2] / "examples"
REQUESTED = bool(os.environ.get("CIA_TEST_SERVERS"))
on_request = pytest.mark.skipif(not REQUESTED, reason="CIA_TEST_SERVERS is not set")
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


def without_recording(example, most_lines):
    """A copy of the example without the lines that are marked as recording's."""
    plain, added = shutil.copytree(example, Path("plain").absolute()), 0
    for file in [*plain.glob("*_app/*_app.py"), *plain.glob("job.py")]:
        lines = file.read_text().splitlines()
        kept = [line for line in lines if not line.endswith("# cia")]
        file.write_text("\n".join(kept))
        added += len(lines) - len(kept)
        assert "cia_cli" not in file.read_text()
    assert added <= most_lines
    return plain


def require_same_weights(recorded, unrecorded):
    # Both servers add the replies up in the order of their arrival, which moves the last digits.
    torch.testing.assert_close(recorded, unrecorded, rtol=0, atol=1e-5)
    print("largest difference:", max((t - unrecorded[n]).abs().max() for n, t in recorded.items()))


def require_stored(recorded):
    final = Run.open(Path("with/run")).rounds()[-1].result()
    assert len(final) == len(recorded)
    assert all(any(each.equal(tensor) for each in final.values()) for tensor in recorded.values())


def audit_as_documented(cia, file, clients):
    text = ast.get_docstring(ast.parse(file.read_text()))
    command = "audit" + text.partition("cia audit")[2].partition("\n\n")[0].replace("\\", "")
    words = (
        command.replace("OUT", "with").replace("task.py", str(file.with_name("task.py"))).split()
    )
    document = cia.json(*words, "--quick")
    server = document["adversaries"][3]
    print("server:", server["strongest"]["auc"], server["strongest"]["rates"][0], server["control"])
    assert server["strongest"]["auc"]["low"] > 0.5
    assert [site["name"] for site in server["breakdown"]["by_client"]] == clients
    assert document["problems"] == []
    views = (each for each in document["premises"] if each["name"] == "view")
    assert [each["status"] for each in views if "server" in each["adversaries"]] == ["shown"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "documented", "lines"),
    [
        ("flower", "federate.py", 4),
        pytest.param("flower_lora", "lora_app/__init__.py", 3, marks=on_request),
    ],
)
def test_a_few_lines_record_a_flower_app_without_changing_it(
    cia, monkeypatch, name, documented, lines
):
    example = EXAMPLES / name
    plain = without_recording(example, lines)
    command = [sys.executable, "-c", BOTH, example, *[plain] * REQUESTED]
    subprocess.run([*loopback_only(), *command], check=True, env=with_path(EXAMPLES / "flower"))
    recorded = load_file("with/final.safetensors")
    require_stored(recorded)
    if REQUESTED:
        require_same_weights(recorded, load_file("without/final.safetensors"))
    monkeypatch.syspath_prepend(example)
    audit_as_documented(cia, example / documented, ["0", "1", "2"])


@pytest.mark.slow
@on_request
def test_two_lines_record_an_nvflare_job_without_changing_it(cia):
    if not (isolated := loopback_only()):
        pytest.skip("NVFlare's simulator may listen on every interface")
    example, finals = EXAMPLES / "nvflare", []
    for folder, out in ((example, "with"), (without_recording(example, 2), "without")):
        command = [*isolated, sys.executable, "job.py", Path(out).absolute()]
        subprocess.run(command, check=True, cwd=folder, env=with_path(folder))
        saved = next(Path(out).rglob("FL_global_model.pt"))
        finals.append(dict(torch.load(saved, weights_only=True)["model"]))
    require_same_weights(*finals)
    require_stored(finals[0])
    audit_as_documented(cia, example / "job.py", ["north", "south", "west"])


def with_path(folder):
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PATH": programs}
