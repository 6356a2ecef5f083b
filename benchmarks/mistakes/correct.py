"""A correct audit for each of the four sources. A mistake calls one with something changed."""

from functools import cache

import numpy as np

from tests.handover import sources
from tests.handover.recordings import NAMES, Loop, dense, written

X, Y = sources.blobs(9000)
MEMBERS, ROWS = 900, 5400
OWNERS = np.repeat([0, 1, 2], [200, 300, 400])
LOOP = Loop(data=(X, Y), owners=OWNERS, rounds=6, epochs=2)


def simulated(inputs=X[:ROWS], labels=Y[:ROWS], settings=None, only="loss,trajectory", **columns):
    source = sources.table(**sources.by_class(inputs, "x"), label=labels, **columns)
    usual = {"data.source": source, "federation.clients": 3, "federation.rounds": 4}
    usual |= {"split.members": MEMBERS, "split.test": 0.5}
    return {"settings": usual | (settings or {}), "only": only}


@cache
def rounds():
    return LOOP.play()


def recorded(played=None, inputs=X[:ROWS], labels=Y[:ROWS], owners=OWNERS, kind="weights"):
    given = sources.records(dense, inputs, labels, len(owners), client=NAMES[owners])
    run, settings = written(played or rounds(), kind=kind), {"data.client_column": "client"}
    return given | {"run": run, "settings": settings, "only": "loss,trajectory"}


@cache
def model(first=0, count=MEMBERS, epochs=60):
    """It trains on `count` records from the `first` on."""
    rows = slice(first, first + count)
    return sources.fitted(dense, X[rows], Y[rows], epochs)


def weights(saved=None, inputs=X[:ROWS], labels=Y[:ROWS], members=MEMBERS, factory=dense):
    """The user states the accuracy that the shipped model has on the non-members, fed rightly."""
    accuracy = sources.accuracy(model(), X[MEMBERS:ROWS], Y[MEMBERS:ROWS])
    given = sources.weights(saved or model(), factory, inputs, labels, members)
    return given | {"settings": {"records.accuracy": accuracy}, "skip": "prediction"}


def predictions(references=None, **columns):
    if references is None:
        references = [model(first) for first in range(ROWS, len(Y), MEMBERS)]
    return sources.predictions(model(), X[:ROWS], Y[:ROWS], MEMBERS, references, **columns)


FIGURES = {
    simulated: "server.tpr",
    recorded: "server.tpr",
    weights: "model.tpr",
    predictions: "model.tpr",
}
MISTAKES = []


def mistake(source, falsifies=()):
    """`falsifies` are the facts that the user could no longer vouch for truthfully."""

    def register(function):
        MISTAKES.append((source, function, falsifies))
        return function

    return register
