"""Runs `cia protect`, and audits a further training by the profile that it wrote.

    python -m benchmarks.protect digits --work DIR [--seeds 0 1 2] [--beside]
    python -m benchmarks.protect clinics --work DIR --beside
    python -m benchmarks.protect tweets --work DIR --beside --data DATA

`--beside` also audits the undefended run and a plain `--defence dp-sgd`. Work in DIR is used again,
so the times are those of the first command. DATA holds airline-tweets.parquet.
"""

import argparse
import runpy
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import torch

from benchmarks.fine_tunes import training
from benchmarks.tables import decimal, percent, print_table
from cia_cli import audit, protect, report, train
from cia_cli.base.progress import silent
from cia_cli.sources.opening import open_case
from cia_cli.workflows.protect.original import Original

LIMITS = {
    "digits": {"server.tpr": 0.1},
    "clinics": {"server.tpr": 0.1},
    "tweets": {"model.tpr": 0.05},
}
# With no workers, all the work counts as this process's.
ALONE = {"runtime.workers": 0}
# The sets are dealt at random, and the blind control doubts one such pair in a hundred.
VOUCH = "non-members"
COLUMNS = ("Seed", "Training", "Accuracy", "Log loss", "TPR at 1%", "Gate", "Epsilon", "Seconds")
SMALL_MODEL, RATE = "sentence-transformers/paraphrase-MiniLM-L3-v2", 1e-4


def timed(work: Callable):
    began = time.process_time()
    return work(), f"{time.process_time() - began:.0f}"


def row(seed: int, name: str, audited, seconds: str) -> list[object]:
    (gate,), metrics = audited.gate, audited.model_dump()["metrics"]
    tried = audited.adversary(gate.figure.partition(".")[0]).tried
    tpr = max((each.rates[0].tpr for each in tried), key=lambda figure: figure.high)
    epsilon = f"{audited.claim.epsilon:.3g}" if audited.claim else "none"
    quality = percent(metrics["accuracy"]), decimal(metrics["log_loss"]).partition(" ")[0]
    return [seed, name, *quality, percent(dict(tpr)), gate.outcome, epsilon, seconds]


def simulation(setting: str, work: Path, seed: int) -> dict:
    """The settings of the undefended run."""
    settings = ALONE | {"seed": seed, "seeded_noise": False}
    if setting == "digits":
        return settings
    with chdir(work):
        runpy.run_path(str(Path(__file__).parents[1] / "examples/table.py"), run_name="__main__")
    columns = {"label": "outcome", "client_column": "clinic", "group_column": "patient"}
    data = {f"data.{key}": value for key, value in columns.items()}
    return (
        settings
        | data
        | {
            "data.source": f"{work}/clinics.csv",
            "federation.partition": "column",
            "federation.rounds": 4,
        }
    )


def fine_tune(data: Path, work: Path, seed: int) -> dict:
    """What the audit of a small text classifier is given."""
    if not (work / "model").exists():
        torch.manual_seed(seed)
        training.classifier(data, work, seed, SMALL_MODEL, RATE, words=12, non_members=4000)
    recipe = {"optimiser": "adamw", "learning_rate": RATE, "local_epochs": 3, "batch_size": 16}
    return {
        "weights": work / "model",
        "members": work / "members.parquet",
        "non_members": work / "non-members.parquet",
        "settings": ALONE | {f"training.{key}": value for key, value in recipe.items()},
    }


def measure(given: argparse.Namespace, seed: int) -> list[list[object]]:
    work, limits, rows = (
        given.work.absolute() / f"{given.setting}-{seed}",
        LIMITS[given.setting],
        [],
    )
    work.mkdir(parents=True, exist_ok=True)
    # Each of a fine-tune's usual 8 shadows would take as long as a trial.
    run, later = work / "undefended", ALONE | {"shadows.count": 2} if given.data else ALONE

    def audited(name: str, **how) -> None:
        rows.append(row(seed, name, *timed(lambda: audit(**how, fail_above=limits, vouch=VOUCH))))
        print(*rows[-1], sep=" | ", flush=True)

    if given.setting == "tweets":
        if not run.exists():
            audited("Undefended", **fine_tune(given.data, work, seed), out=run)
    else:
        first = {"settings": simulation(given.setting, work, seed), "out": run, "resume": True}
        audited("Undefended", profile="digits", **first) if given.beside else train(
            "digits", **first
        )
    asked = {"limits": limits, "settings": later, "trials": given.trials, "out": work / "search"}
    found, seconds = timed(lambda: protect(run, **asked, vouch=VOUCH))
    print(f"{len(found.confirmations)} confirmation(s); {found.chosen and found.chosen.settings}")
    if found.chosen is None:
        return [*rows, [seed, "Nothing chosen", *[""] * 5, seconds]]
    rows.append(row(seed, "Chosen", report(found.chosen.run), seconds))
    print(*rows[-1], sep=" | ", flush=True)
    # The participant's attack takes a third of the time, and a gate on the server does not read it.
    further = {"out": work / "further", "resume": True, "skip": "trajectory-participant"}
    audited("Further training", profile=found.profile, **further)
    if given.beside:
        plain = {"settings": {"defence.dp-sgd": {}}, "out": work / "plain", "resume": True}
        profile = Original.of(open_case(run, None, later, silent), []).plan.profile
        audited("Plain DP-SGD", run=train(profile, **plain).run)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=LIMITS)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--beside", action="store_true")
    given = parser.parse_args()
    print_table(COLUMNS, [each for seed in given.seeds for each in measure(given, seed)])


if __name__ == "__main__":
    main()
