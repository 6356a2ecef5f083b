"""Faults of a run that distort the figures of any attack on it."""

from collections.abc import Iterator, Sequence

from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture, Manifest, RoundMarker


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
