"""How often an audit complains of a recording that is right.

    python -m benchmarks.honest_recordings [FIRST_SEED]

There are 60: twenty ways to run a federation, each with three of twelve models. A complaint is a
refusal, a correction, a failed premise, or an open premise on what the recording holds. Defences
and the accuracy are declared. The seed also decides which models meet which way.
"""

import sys
import tempfile
from contextlib import chdir

import numpy as np
import torch

from cia_cli import CiaError
from tests.handover import recordings as made
from tests.handover.recordings import DEFENCES, MEMBERS, changing

MODELS = [
    *(made.dense, made.with_tanh, made.wide, made.narrow, made.linear, made.deep),
    *(made.with_dropout, made.convolutional, made.with_batch_norm, made.Recurrent),
]
FOUR = np.arange(MEMBERS) % 4


def by_class(labels):
    """Each client holds mostly some of the classes."""
    return np.where(FOUR, labels[:MEMBERS] % 4, np.arange(MEMBERS) % 3)


def sampled(rng, count):
    """In turn, so that each of the four clients takes part."""
    order = rng.permutation(4)
    return lambda number, places: [order[(count * number + n) % 4] for n in range(count)]


def failing(rng):
    """After the first round, each client fails a third of the time, and sometimes all do."""
    return lambda number, places: [p for p in places if number == 1 or rng.random() > 1 / 3]


def reversing(start, local, client):
    """The last client attacks the training, with a large change in the wrong direction."""
    return changing(lambda change: -5 * change)(start, local, client) if client == 3 else local


def like_adam(mean):
    return 0.02 * mean / (mean.abs() + 1e-3)


def with_noise(mean):
    return mean + 0.01 * torch.randn_like(mean)


def ways(rng, labels):
    """For each, the options of its loop and the defence that it declares."""
    two = tuple(rng.choice(np.arange(1, 6), 2, replace=False))
    shorter = {"rounds": 6, "epochs": 2, "owners": FOUR}
    yield "SGD", {}, None
    yield "Adam", {"optimiser": made.adam, "epochs": 6}, None
    yield "skewed clients", {"owners": by_class(labels), "rounds": 4, "epochs": 2}, None
    yield "a slow server", {"epochs": 1, "rounds": 8, "server": lambda mean: 0.6 * mean}, None
    yield "two of four clients", shorter | {"present": sampled(rng, 2)}, None
    yield "clients in turn", shorter | {"present": sampled(rng, 1), "rounds": 8}, None
    yield "clients that fail", shorter | {"present": failing(rng)}, None
    yield "two rounds discarded", {"rounds": 5, "epochs": 3, "discards": two}, None
    yield "failures and discards", shorter | {"present": failing(rng), "discards": (1, 6)}, None
    yield "momentum and sampling", shorter | {"present": sampled(rng, 3), "momentum": 0.5}, None
    yield "a server like Adam", shorter | {"present": sampled(rng, 3), "server": like_adam}, None
    yield "a median, and failures", shorter | {"present": failing(rng), "merge": made.median}, None
    yield (
        "a median, and an attacker",
        {"owners": FOUR, "sent": reversing, "merge": made.median},
        None,
    )
    yield "widths", {"factory": made.of_width, "sizes": (32, 64, 96)}, None
    padding = {"recorded": made.zero_padded} if rng.random() < 0.5 else {}
    yield "ranks", {"factory": made.OfRank, "sizes": (4, 8, 16), **padding}, None
    yield (
        "noise at the server",
        {"server": with_noise, "discards": (2,), "rounds": 4},
        "server-noise",
    )
    for name, change in DEFENCES.items():
        yield name, {"sent": changing(change)}, name


def complaints_about(loop, defence, seed):
    settings = {f"defence.{defence}": {}} if defence else {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        try:
            run = made.written(rounds := loop.play(seed))
            settings["records.accuracy"] = loop.accuracy_of(rounds[-1][2])
            audit = loop.audit(run, settings=settings)
        except CiaError as refusal:
            return [refusal.cause], None
    unmet = (each for each in audit.premises if each.name == "view" and not each.holds)
    said = [each.cause for each in (*audit.problems, *unmet)]
    said += [each for each in audit.warnings if "Correct the recording" in each]
    return list(dict.fromkeys(said)), audit.server.strongest.auc.value


def drawn(seed):
    """The way, its loop and its defence."""
    rng, data = np.random.default_rng(seed), made.noisy_digits(seed, 0.4 * (seed % 3 > 0))
    way, options, defence = list(ways(rng, data[1]))[seed % 20]
    usual = {"factory": MODELS[rng.integers(len(MODELS))], "data": data}
    return way, made.Loop(**usual | options), defence


if __name__ == "__main__":
    first, complaints = int(sys.argv[1]) if sys.argv[1:] else 1000, 0
    for seed in range(first, first + 60):
        way, loop, defence = drawn(seed)
        said, area = complaints_about(loop, defence, seed)
        complaints += bool(said)
        print(f"{seed}: {loop.factory.__name__}, {way}: AUC {area or 0:.2f}", *said, flush=True)
    print(f"{complaints} of 60 got a complaint")
