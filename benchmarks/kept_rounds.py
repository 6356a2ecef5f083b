"""What the attack `trajectory` finds in a recording that has outgrown its budget.

    python -m benchmarks.kept_rounds

Three clients train a narrow network on noisy digits for 20 rounds. Each row is the mean of five
trainings. It compares the updates that the recorder keeps with as many of the last ones.
"""

import logging
import tempfile
from contextlib import chdir
from dataclasses import replace

import numpy as np

from benchmarks.tables import print_table
from cia_cli.base.progress import silent
from cia_cli.core.weights import size_in_bytes
from cia_cli.kinds.base import scores_by_row
from cia_cli.runs.manifest import read_markers
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack
from cia_cli.sources.opening import open_case
from cia_cli.stats.intervals import auc
from tests.handover import recordings as made
from tests.handover import sources

SEEDS, BUDGETS = range(10, 15), (10, 20, 35)


def figures(case, kept):
    """With the updates of those pairs of a round and a client. The FPR is 1%."""
    rounds = (
        replace(r, updates=tuple(u for u in r.updates if (r.number, u.client) in kept))
        for r in case.rounds
    )
    spec = installed().find(MembershipAttack, "trajectory")
    scores = scores_by_row(replace(case, rounds=tuple(rounds)), spec, "evaluate", "calibrate")
    members, others = (scores[case.rows("evaluate", "calibrate", member=m)] for m in (True, False))
    return len(kept), 100 * np.mean(members > np.quantile(others, 0.99)), auc(members, others).value


def updates_of(run):
    markers = read_markers(run)
    return [(m.number, update.client) for m in markers for update in m.updates if update.file]


def compared(seed):
    loop = made.Loop(made.narrow, made.noisy_digits(seed), rounds=20, epochs=1)
    run = made.written(rounds := loop.play(seed))
    given = sources.records(made.narrow, *loop.data, made.MEMBERS)
    settings = {"model.name": given.pop("model")} | {f"records.{k}": v for k, v in given.items()}
    case, every = open_case(run, None, settings, silent), updates_of(run)
    rows = [2 * figures(case, every)]
    for models in BUDGETS:
        budget = 1.1 * models * size_in_bytes(rounds[0][0]) / 1e9
        kept = updates_of(made.written(rounds, f"within-{models}", budget_gb=budget))
        rows.append(figures(case, kept) + figures(case, every[-len(kept) :]))
    return rows


if __name__ == "__main__":
    logging.getLogger("cia").disabled = True
    found = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            found.append(compared(seed))
    print_table(
        ["Updates", "TPR, as kept", "AUC", "TPR, the last", "AUC"],
        [
            [f"{n:.0f}", f"{a:.0f}", f"{b:.2f}", f"{c:.0f}", f"{d:.2f}"]
            for n, a, b, _, c, d in np.mean(found, 0)
        ],
    )
