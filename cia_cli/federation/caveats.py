"""Faults of a training that distort the figures of any attack on it."""

from collections.abc import Iterator

import numpy as np

from cia_cli.core.truth import Truth
from cia_cli.data.dataset import Dataset
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.premises import Caveat
from cia_cli.schema.manifest import Architecture, Metrics
from cia_cli.schema.profile import Profile


def about_training(profile: Profile, architecture: Architecture) -> Iterator[Caveat]:
    if profile.scenario.active:
        text = "The first client is an active attacker: it steers the model towards the property."
        yield Caveat.of("active-attacker", text)
    if profile.defence and Layout.of(architecture).has_statistics:
        yield Caveat.of(
            "undefended-statistics",
            "The defences leave BatchNorm's statistics as they are, and no attack here reads them.",
        )


def has_learnt(dataset: Dataset, truth: Truth, final: Metrics) -> bool:
    members = dataset.records[np.flatnonzero(truth.member)]
    return final.train_accuracy.low > dataset.task.baseline(members.labels)


def about_model(dataset: Dataset, truth: Truth, final: Metrics) -> Iterator[Caveat]:
    is_measured = (final.train_accuracy.low, final.train_accuracy.high) != (0, 1)
    if is_measured and not has_learnt(dataset, truth, final):
        yield Caveat.of(
            "nothing-learnt",
            f"The model does no better than {dataset.task.form.guessing}. That it leaks little "
            "says nothing about a model that has learnt.",
        )
