"""How often does an audit say `leak` where there is none?

python -m benchmarks.false_alarms [SETTING ...]

In the tables, membership is a coin flip. The weights and the recordings are of models that learnt
other records by heart, drawn as the members and the non-members are.
"""

import sys
import tempfile
from collections import Counter
from contextlib import chdir
from functools import partial

import numpy as np

import cia_cli
from tests.handover import recordings as made
from tests.handover import sources


def table(rng, settings=None, **shape):
    return {"predictions": sources.table(**sources.coin_flips(rng, **shape)), "settings": settings}


def unseen(rng, rows_each):
    """Records whose people differ, and whose site `Ash` is easy."""
    person = np.arange(2400) // rows_each
    inputs, labels = sources.blobs(2400, rng.integers(2**31))
    easy = sources.blobs(2400, seed := rng.integers(2**31), spread=0.6)
    site = np.random.default_rng(seed).choice(3, 2400, p=[0.1, 0.4, 0.5])
    inputs, labels = np.where(site[:, None], inputs, easy[0]), np.where(site, labels, easy[1])
    inputs = inputs[person] + 0.5 * (rows_each > 1) * rng.normal(size=inputs.shape)
    columns = {"site": made.NAMES[site[person]], "patient": person}
    settings = {"data.client_column": "site", "data.group_column": "patient"}
    return (inputs.astype(np.float32), labels[person], 600), columns, settings


def weights(rng, rows_each):
    records, columns, settings = unseen(rng, rows_each)
    model = sources.fitted(made.dense, *sources.blobs(600, rng.integers(2**31)), epochs=20)
    given = sources.weights(model, made.dense, *records, **columns)
    return given | {"settings": settings | {"shadows.count": 2}, "skip": "prediction"}


def recorded(rng, rows_each):
    records, columns, settings = unseen(rng, rows_each)
    run = made.Loop(data=sources.blobs(450, rng.integers(2**31)), rounds=2).record()
    given = sources.records(made.dense, *records, **columns)
    return given | {"run": run, "settings": settings | {"shadows.count": 2}, "skip": "prediction"}


BY_SITE, BY_PATIENT = {"data.client_column": "site"}, {"data.group_column": "patient_id"}
SETTINGS = {
    "rows": (30, partial(table, people=3000)),
    "few-rows": (20, partial(table, people=300)),
    "groups-given": (30, partial(table, settings=BY_PATIENT, people=200, rows_each=15)),
    "groups-found": (30, partial(table, people=400, rows_each=5)),
    "easy-site": (30, partial(table, settings=BY_SITE, people=4000, easy_share=0.04)),
    "both": (
        20,
        partial(table, settings=BY_SITE, people=500, rows_each=6, easy_share=0.1),
    ),
    "weights-sites": (10, partial(weights, rows_each=1)),
    "weights-groups": (10, partial(weights, rows_each=4)),
    "recorded-sites": (10, partial(recorded, rows_each=1)),
    "recorded-groups": (10, partial(recorded, rows_each=4)),
}

if __name__ == "__main__":
    total = Counter()
    for place, (name, (count, hand_over)) in enumerate(SETTINGS.items()):
        verdicts = Counter()
        for seed in range(count if name in sys.argv[1:] or not sys.argv[1:] else 0):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                audit = cia_cli.audit(**hand_over(np.random.default_rng([place, seed])))
            withheld = any(each.withheld for each in audit.adversaries)
            verdicts["withheld" if withheld else audit.verdict] += 1
        print(name, dict(verdicts), flush=True)
        total += verdicts
    print(f"{total['leak']} of {total.total()} say leak, and {total['withheld']} are withheld")
