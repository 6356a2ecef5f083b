"""Faults of a run that distort the figures of any attack on it."""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from cia_cli.arrays import Flags
from cia_cli.data.dataset import Dataset
from cia_cli.data.truth import Truth
from cia_cli.models.layout import Layout
from cia_cli.profile import Profile
from cia_cli.runs.manifest import Architecture, Manifest, Metrics, RoundMarker


def copied(dataset: Dataset, truth: Truth) -> Flags:
    """For each test record, whether it is a copy of a member."""
    scored = truth.rows("evaluate", "calibrate", member=False)
    return np.isin(dataset.content_rank[scored], dataset.content_rank[truth.member])


def about_data(dataset: Dataset, truth: Truth) -> Iterator[str]:
    scored = truth.rows("evaluate", "calibrate", member=False)
    if copies := copied(dataset, truth).sum():
        yield (
            f"{copies:,} of the {len(scored):,} test records are copies of members. "
            "No attack can tell those apart, so the leak is understated."
        )
    yield from _spelt_twice("classes", dataset.classes)
    yield from _spelt_twice("clients", dataset.sites or ())
    if dataset.groups is not None:
        theirs = dataset.groups[np.flatnonzero(truth.member)]
        if relatives := np.isin(dataset.groups[scored], theirs).sum():
            yield (
                f"{relatives:,} of the {len(scored):,} test records belong to a group that also "
                "has members. What is learnt about a group helps both, so the leak is understated."
            )
    labels = dataset.records.labels.numpy()
    if strangers := np.isin(labels[scored], labels[: dataset.train_size], invert=True).sum():
        yield (
            f"{strangers:,} of the {len(scored):,} test records have a class that no training "
            "record has. Their class alone shows them to be non-members."
        )


def _spelt_twice(what: str, names: Sequence[str]) -> Iterator[str]:
    first: dict[str, str] = {}
    for name in dict.fromkeys(names):
        plain = unicodedata.normalize("NFKC", name).casefold().strip(". \0")
        # Single letters differ by their case in earnest.
        if first.setdefault(plain, name) != name and len(plain) > 1:
            yield f"'{first[plain]}' and '{name}' count as two {what}. If they are one, merge them."
            return


def about_training(profile: Profile, architecture: Architecture) -> Iterator[str]:
    if profile.scenario.active:
        yield "The first client is an active attacker: it steers the model towards the property."
    if profile.defence and Layout.of(architecture).has_statistics:
        yield (
            "The defences leave BatchNorm's statistics as they are, and no attack here reads those."
        )


def about_statistics(architecture: Architecture) -> Iterator[str]:
    if Layout.of(architecture).has_statistics:
        yield (
            "The model has BatchNorm. The attacks take gradients with its stored statistics, and "
            "clients took theirs with each batch's. So the figures from updates may be far too low."
        )


def about_rounds(markers: Sequence[RoundMarker]) -> Iterator[str]:
    if len(markers) < markers[-1].number:
        yield (
            f"The run stores {len(markers):,} of its {markers[-1].number:,} rounds. Attacks that "
            "follow the rounds would find more in them all."
        )


def about_model(dataset: Dataset, truth: Truth, final: Metrics) -> Iterator[str]:
    labels = dataset.records.labels.numpy()[truth.member]
    if final.train_accuracy.low <= np.bincount(labels).max() / len(labels):
        yield (
            "The model does no better than naming the commonest class. That it leaks little "
            "says nothing about a model that has learnt."
        )


def about_updates(markers: Sequence[RoundMarker]) -> Iterator[str]:
    kept = [update.file is not None for marker in markers for update in marker.updates]
    if not all(kept):
        yield (
            f"The run stores {sum(kept):,} of the {len(kept):,} updates (storage.keep_updates). "
            "A server that keeps them all may learn more."
        )


def about_shadows(manifest: Manifest) -> Iterator[str]:
    if manifest.recording:
        yield (
            "The shadow models are trained with plain SGD, as the run does not say how it was. "
            "--set training.KEY=VALUE brings them closer, and the attacks may then find more."
        )
    if any(defence.view == "server" for defence in manifest.defences):
        yield (
            "The shadow models train without the run's defences. An attacker who copies those "
            "too may learn more."
        )
