"""Runs a Flower app on this machine: a SuperLink and three SuperNodes on loopback, no telemetry.

    python examples/flower/federate.py OUT [APP]
    cd examples/flower
    cia audit OUT/run --model digits_app.task:Net --client-column client \\
        --members digits_app.task:training_data --non-members digits_app.task:test_data
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

CLIENTS, SECONDS = 3, 400


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def federation():
    """Yields a function that runs an app's folder, and returns once its final model is saved."""
    with tempfile.TemporaryDirectory() as home, ExitStack() as started:
        environment = os.environ | {
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_HOME": home,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

        def start(*command):
            process = subprocess.Popen(command, env=environment, cwd=home, start_new_session=True)
            started.callback(process.wait)
            started.callback(os.killpg, process.pid, signal.SIGKILL)

        def run(app, out):
            out.mkdir(parents=True, exist_ok=True)
            command = ["flwr", "run", app, "here", "--stream", "-c", f"out='{out.absolute()}'"]
            subprocess.run(command, env=environment, check=True, timeout=SECONDS)

        port = free_port()
        link = f"127.0.0.1:{port}"
        settings = f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{link}"\n'
        Path(home, "config.toml").write_text(f"{settings}insecure = true\n")
        local = ["--insecure", "--host", "127.0.0.1", "--port"]
        start("flower-superlink", "--disable-runtime-dependency-installation", *local, str(port))
        wait_for(port)
        for client in range(CLIENTS):
            own = ["--superlink", link, "--node-config", f"partition-id={client}"]
            start("flower-supernode", *own, *local, str(free_port()))
        yield run


def wait_for(port):
    for _ in range(4 * SECONDS):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.25)
    raise TimeoutError("The SuperLink did not start.")


if __name__ == "__main__":
    with federation() as run:
        app = Path(sys.argv[2]) if sys.argv[2:] else Path(__file__).parent
        run(app.absolute(), Path(sys.argv[1]))
