"""Runs the product's main paths on a simulated GPU. It exits with 1 if any of them fails.

    OMP_NUM_THREADS=1 python -m tests.device --rules mps --counts [PATH ...]

`--rules cpu` runs the same commands with no simulator, to compare the figures that are printed.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from contextlib import chdir
from pathlib import Path

_LINES_SHOWN = 8


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"  # Before the libraries read it.
    from tests.device import paths

    parser = argparse.ArgumentParser("python -m tests.device", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PATH", help=", ".join(paths.PATHS))
    parser.add_argument("--rules", choices=("cuda", "mps", "cpu"), default="cuda")
    parser.add_argument("--counts", action="store_true", help="show kernels, copies and waits")
    parser.add_argument("--keep", metavar="DIR", help="work in this folder, not in a temporary one")
    asked = parser.parse_args()
    if unknown := set(asked.names) - paths.PATHS.keys():
        parser.error(f"there is no path {', '.join(sorted(unknown))}")
    if asked.rules != "cpu":
        paths.use_device(asked.rules)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(asked.keep or temporary).resolve()).mkdir(parents=True, exist_ok=True)
        os.environ["CIA_RUNS"] = str(folder / "runs")
        with chdir(folder):
            passed = [run(paths.PATHS[name], asked.counts) for name in asked.names or paths.PATHS]
    sys.exit(not all(passed))


def run(path, with_counts):
    from tests.device.simulator import counts, refusals

    counts.clear()
    refusals.clear()
    began = time.process_time()
    try:
        said, outcome = path() or "", "ok"
        assert not refusals, "a rule was broken, and the error was caught"
    except Exception:
        said, outcome = f"\n{traceback.format_exc(-4)}", "FAIL"
        said += "".join(f"refused at {each}\n" for each in dict.fromkeys(refusals))
    print(f"{outcome:4} {path.__name__} ({time.process_time() - began:.0f} s) {said}", flush=True)
    for what, lines in sorted(counts.items()) if with_counts else ():
        top = ", ".join(f"{line} {count:.3g}" for line, count in lines.most_common(_LINES_SHOWN))
        print(f"       {what}: {lines.total():.4g}  ({top})", flush=True)
    return outcome == "ok"


if __name__ == "__main__":
    main()
