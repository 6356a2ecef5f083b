"""Scores a source attack against the truth, beside what the labels alone give away."""

import numpy as np

from cia_cli.arrays import Ints
from cia_cli.data.truth import NOBODY, Truth
from cia_cli.documents.attacks import SourceFigures
from cia_cli.documents.base import Figure
from cia_cli.evaluation.intervals import proportion


def source_accuracy(guess: Ints, owner: Ints) -> Figure:
    """The share of the members that are given to their owner."""
    member = owner != NOBODY
    return proportion(int((guess == owner)[member].sum()), int(member.sum()))


def label_only_guess(labels: Ints, truth: Truth) -> Ints:
    """For every record, the client that holds the most records of its class."""
    holdings = np.zeros((labels.max() + 1, len(truth.clients)), dtype=np.int64)
    np.add.at(holdings, (labels[truth.member], truth.owner[truth.member]), 1)
    return np.asarray(holdings.argmax(axis=1)[labels])


def source_figures(
    method: str, round: int, guess: Ints, rows: Ints, labels: Ints, truth: Truth
) -> SourceFigures:
    """`guess` is for the data set's `rows`; `labels` is for all of its records."""
    owner = truth.owner[rows]
    return SourceFigures(
        method=method,
        round=round,
        accuracy=source_accuracy(guess, owner),
        label_only_accuracy=source_accuracy(label_only_guess(labels, truth)[rows], owner),
        chance=1 / len(truth.clients),
        by_round=[],
    )
