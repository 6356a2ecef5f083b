"""Faults of a run that distort the figures of any attack on it."""

from collections.abc import Iterator

import numpy as np

from cia_cli.data.dataset import Dataset
from cia_cli.data.truth import Truth
from cia_cli.runs.manifest import Metrics


def about_data(dataset: Dataset, truth: Truth) -> Iterator[str]:
    scored = truth.rows("evaluate", "calibrate", member=False)
    if copies := np.isin(dataset.content_rank[scored], dataset.content_rank[truth.member]).sum():
        yield (
            f"{copies:,} of the {len(scored):,} test records are copies of members. "
            "No attack can tell those apart, so the leak is understated."
        )
    labels = dataset.records.labels.numpy()
    if strangers := np.isin(labels[scored], labels[: dataset.train_size], invert=True).sum():
        yield (
            f"{strangers:,} of the {len(scored):,} test records have a class that no training "
            "record has. Their class alone shows them to be non-members."
        )


def about_model(dataset: Dataset, truth: Truth, final: Metrics) -> Iterator[str]:
    labels = dataset.records.labels.numpy()[truth.member]
    if final.train_accuracy.low <= np.bincount(labels).max() / len(labels):
        yield (
            "The model does no better than naming the commonest class. That it leaks little "
            "says nothing about a model that has learnt."
        )
