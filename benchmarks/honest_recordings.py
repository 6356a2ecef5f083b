"""How often an audit complains of a recording that is right: ten models, recorded in four ways.

python -m benchmarks.honest_recordings
"""

import tempfile
from contextlib import chdir
from itertools import product

import numpy as np

from cia_cli import CiaError
from tests.handover import recordings as made

MODELS = [
    *(made.dense, made.with_tanh, made.wide, made.narrow, made.linear, made.deep),
    *(made.with_dropout, made.convolutional, made.with_batch_norm, made.Recurrent),
]


def by_class(labels):
    """Each client holds mostly some of the classes."""
    owners = np.where(
        np.arange(made.MEMBERS) % 4, labels[: made.MEMBERS] % 4, np.arange(made.MEMBERS) % 3
    )
    return {"owners": owners, "rounds": 4, "epochs": 2}


def slow(change):
    return 0.6 * change


WAYS = {
    "SGD": lambda labels: {},
    "Adam": lambda labels: {"optimiser": made.adam, "epochs": 6},
    "skewed clients": by_class,
    "one epoch, a slow server": lambda labels: {
        "epochs": 1,
        "rounds": 8,
        "server": slow,
    },
}

if __name__ == "__main__":
    complaints = 0
    for seed, (model, way) in enumerate(product(MODELS, WAYS), start=100):
        data = made.noisy_digits(seed, noise=0.4 * (seed % 3 > 0))
        loop = made.Loop(model, data, **WAYS[way](data[1]))
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            try:
                audit = loop.audit(loop.record(seed=seed))
            except CiaError as refusal:
                complaints += 1
                print(f"{model.__name__}, {way}: {refusal.cause}")
                continue
        said = [problem.cause for problem in audit.problems]
        said += [each for each in audit.warnings if "Correct the recording" in each]
        complaints += bool(said)
        controls = "/".join(audit.adversaries[place].control.outcome for place in (0, 3))
        print(
            f"{model.__name__}, {way}: AUC {audit.server.strongest.auc.value:.2f}", controls, *said
        )
    print(f"{complaints} of {len(MODELS) * len(WAYS)} got a complaint")
