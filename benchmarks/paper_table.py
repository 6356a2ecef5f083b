"""Makes the chained-inference paper's table, and prints it as Markdown.

It trains four runs under --out and attacks them through the command line. Run again, it goes on
from the runs and caches that are there.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

from benchmarks.tables import peak_gigabytes, percent, print_table

CELLS = [(10, 100), (10, 1), (100, 100), (100, 1)]
PROFILES = {10: "cifar10", 100: "cifar10-k100"}
RATES = [0.5, 0.3, 0.1, 0.01]

# Precision and chain accuracy as the paper's text gives them.
PUBLISHED = {(10, 100, "prediction"): ("56.65", "24.02"), (10, 100, "grad"): ("63.31", "25.17")}
# Source accuracy on members, from Hu et al.
PUBLISHED_SOURCE = {(10, 100): "47.8", (10, 1): "49.9"}
NOT_GIVEN = "not given"


def cia(*arguments: object) -> dict:
    command = [sys.executable, "-m", "cia_cli", *map(str, arguments), "--json"]
    finished = subprocess.run(command, stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)


def measure(clients: int, alpha: int, data: str, out: Path, seed: int) -> dict:
    run = out / f"k{clients}-alpha{alpha}"
    setting = ["--profile", PROFILES[clients], "--alpha", alpha, "--data", data, "--seed", seed]
    results = {"training": cia("fl", "train", *setting, "--out", run, "--resume")}
    rates = [word for rate in RATES for word in ("--fpr", rate)]
    for method in ("grad", "prediction"):
        chain = ["attack", "chain", "--run", run, "--mia", method]
        results[method] = cia(*chain)
        results[method, "rates"] = cia(*chain, *rates)
    return results


def print_tables(results: dict) -> None:
    chains, sources, by_rate = [], [], []
    for cell, result in results.items():
        for method in ("prediction", "grad"):
            mia, chain = result[method]["mia"], result[method]["chain"]
            precision, accuracy = PUBLISHED.get((*cell, method), (NOT_GIVEN, NOT_GIVEN))
            name = [*cell, f"`{method}`"]
            figures = map(percent, (mia["precision"], chain["accuracy"], chain["recall"]))
            chains.append([*name, next(figures), precision, next(figures), accuracy, next(figures)])
            points = result[method, "rates"]["points"]
            by_rate.append([*name, *(percent(point["chain"]["accuracy"]) for point in points)])
        sia, training = result["grad"]["sia"], result["training"]
        fit = (f"{100 * training[f'{part}_accuracy']['value']:.1f}" for part in ("train", "test"))
        measured = [percent(sia["accuracy"]), PUBLISHED_SOURCE.get(cell, NOT_GIVEN)]
        controls = [percent(sia["label_only_accuracy"]), f"{100 * sia['chance']:g}"]
        sources.append([*cell, " / ".join(fit), *measured, *controls])
    columns = ["Precision", "Published", "Chain accuracy", "Published", "Chain recall"]
    print_table(["K", "alpha", "Attack", *columns], chains)
    columns = ["Train / test", "Source accuracy", "Published", "From the label alone", "Chance"]
    print_table(["K", "alpha", *columns], sources)
    print_table(["K", "alpha", "Attack", *(f"FPR {rate:.0%}" for rate in RATES)], by_rate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="as for cia fl train")
    parser.add_argument("--out", type=Path, default=Path("runs/paper-table"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_tables({cell: measure(*cell, options.data, options.out, options.seed) for cell in CELLS})
    print(f"Peak resident memory of any command: {peak_gigabytes(resource.RUSAGE_CHILDREN):.2f} GB")
