"""Faults of a training that distort the figures of any attack on it."""

from collections.abc import Iterator

import numpy as np

from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.schema.profile import Profile


def about_training(profile: Profile, architecture: Architecture) -> Iterator[str]:
    if profile.scenario.active:
        yield "The first client is an active attacker: it steers the model towards the property."
    if profile.defence and Layout.of(architecture).has_statistics:
        yield (
            "The defences leave BatchNorm's statistics as they are, and no attack here reads those."
        )


def about_model(dataset: Dataset, truth: Truth, final: Metrics) -> Iterator[str]:
    labels = dataset.records.labels.numpy()[truth.member]
    if final.train_accuracy.low <= np.bincount(labels).max() / len(labels):
        yield (
            "The model does no better than naming the commonest class. That it leaks little "
            "says nothing about a model that has learnt."
        )
