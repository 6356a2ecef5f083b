"""Faults of a training that distort the figures of any attack on it."""

from collections.abc import Iterator

import numpy as np

from cia_cli.core.task import Task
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
    task = dataset.task
    if final.train_accuracy.low <= task.baseline(
        dataset.records[np.flatnonzero(truth.member)].labels
    ):
        yield (
            f"The model does no better than {guessing(task)}. That it leaks little says nothing "
            "about a model that has learnt."
        )


def guessing(task: Task) -> str:
    return "naming the commonest class" if task.labels == "class" else "one answer for all"
