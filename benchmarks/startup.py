"""Times `cia --help` and the main commands on the default profile."""

import os
import statistics
import subprocess
import sys
import tempfile
import time


def seconds(command: str) -> float:
    began = time.perf_counter()
    arguments = [sys.executable, "-m", "cia_cli", *command.split()]
    subprocess.run(arguments, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    print(
        f"cia --help: {statistics.median(seconds('--help') for _ in range(9)):.2f} s, median of 9"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CIA_RUNS"] = folder
        for command in ("fl train", "attack chain --mia grad --fpr 0.1", "audit"):
            print(f"cia {command}: {seconds(command):.1f} s")
