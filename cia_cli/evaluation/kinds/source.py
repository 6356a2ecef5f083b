"""Scores a source attack against the truth, beside what the labels alone give away."""

import numpy as np

from cia_cli.base.arrays import Floats, Ints
from cia_cli.core.truth import NOBODY, Truth
from cia_cli.evaluation.case import Target
from cia_cli.schema.documents.attacks import SourceFigures
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.specs import SourceAttack
from cia_cli.stats.intervals import proportion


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


def judge_sources(
    target: Target, spec: SourceAttack, by_client: Floats, rows: Ints, round: int
) -> SourceFigures:
    """The figures of records x clients scores, on the members among their `rows`."""
    labels = target.dataset.records.labels.numpy()
    return source_figures(spec.name, round, by_client.argmax(axis=1), rows, labels, target.truth)
