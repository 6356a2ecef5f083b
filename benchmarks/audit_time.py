"""Trains by a profile and audits the run, and compares the processor time of the two.

    python -m benchmarks.audit_time PROFILE [--data DATA] [--no-shadows] [--set KEY=VALUE]

It also counts the backward passes, and prints the audit's own estimate of its time.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.counting import counted
from benchmarks.tables import decimal, peak_gigabytes, percent, print_table
from cia_cli import audit, train
from cia_cli.base.progress import Note
from cia_cli.base.settings import parse_assignments

WITH_SHADOWS = ("prediction", "lira", "rmia")


def say_estimate(event: object) -> None:
    if isinstance(event, Note) and "Estimated" in event.text:
        print(event.text, flush=True)


def print_attacks(result) -> None:
    trials = {each.method: each for adversary in result.adversaries for each in adversary.tried}
    rows = [
        (name, decimal(dict(t.auc)), *(percent(r and dict(r)) for r in (at.tpr, at.fpr)))
        for name, t in trials.items()
        for at in t.rates[:1]
    ]
    print_table(("Attack", "AUC", "TPR at 1%", "FPR"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile")
    parser.add_argument("--data")
    parser.add_argument("--no-shadows", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    parser.add_argument("--out", type=Path, help="keep the run here")
    given = parser.parse_args()
    # With no workers, all the work counts as this process's.
    settings = {"runtime.workers": 0} | parse_assignments(given.settings)
    settings |= {"data.source": given.data} if given.data else {}
    with tempfile.TemporaryDirectory() as folder:
        run, began = given.out or Path(folder, "run"), time.process_time()
        train(profile=given.profile, settings=settings, out=run, resume=True)
        trained = time.process_time()
        print(f"The training took {trained - began:.0f} processor seconds.", flush=True)
        with counted() as passes:
            skip = WITH_SHADOWS if given.no_shadows else ()
            result = audit(run, skip=skip, trust=True, progress=say_estimate)
        took = time.process_time() - trained
    print_attacks(result)
    print(*(f"{each.name} failed: {each.reason}" for each in result.skipped if each.failed))
    print(f"The audit took {took:.0f}: {took / (trained - began):.2f} times as long.")
    print(f"{passes}. The peak was {peak_gigabytes():.1f} GB.")


if __name__ == "__main__":
    main()
