"""Opens a complete run."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch

from cia_cli.data.dataset import Dataset
from cia_cli.data.sources import load_dataset, locate
from cia_cli.data.truth import Truth
from cia_cli.errors import InputError
from cia_cli.federation.stream import Round, Update
from cia_cli.models.architecture import Weights
from cia_cli.runs.cache import Cache
from cia_cli.runs.manifest import (
    Manifest,
    RoundMarker,
    StoredFile,
    read_manifest,
    read_markers,
    require_sound,
)
from cia_cli.runs.stored import damaged, fetch, require_all_rounds, resume_command
from cia_cli.runs.truth_table import decode_truth
from cia_cli.runs.views import clients_of


@dataclass(frozen=True)
class Run:
    """All that a run holds. Attacks get a view of it instead."""

    folder: Path
    manifest: Manifest
    markers: tuple[RoundMarker, ...]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        manifest = read_manifest(folder)
        require_sound(folder, manifest)
        markers = read_markers(folder)
        if manifest.rounds is None:
            raise InputError(
                f"The run {folder} is unfinished: it has {len(markers)} of "
                f"{manifest.simulation.profile.federation.rounds} rounds.",
                f"If it is no longer training, finish it with: {resume_command(folder)}",
            )
        require_all_rounds(folder, manifest.rounds, markers)
        return cls(folder, manifest, tuple(markers[: manifest.rounds]))

    @property
    def cache(self) -> Cache:
        return Cache(self.folder / "cache")

    def rounds(self) -> tuple[Round, ...]:
        return tuple(stored_round(self.folder, marker) for marker in self.markers)

    def truth(self) -> Truth:
        if self.manifest.records is None:
            raise damaged(self.folder, "it has no table of records")
        return decode_truth(fetch(self.folder, self.manifest.records), clients_of(self.rounds()))


def stored_round(folder: Path, marker: RoundMarker) -> Round:
    load = partial(_load_weights, folder)
    updates = tuple(
        Update(update.client, update.count, partial(load, update.file), update.kind, update.stage)
        for update in marker.updates
        if update.file
    )
    start, result = partial(load, marker.start), partial(load, marker.result)
    return Round(marker.number, start, result, marker.participants, updates)


def training_data(folder: Path, manifest: Manifest, moved_to: str | None = None) -> Dataset:
    """The data that trained the run, read again from its source and checked to be the same."""
    options = manifest.simulation.profile.data
    remedy = "Give the data as it was with --data PATH, or train a new run."
    if moved_to is not None:
        options = options.model_copy(update={"source": locate(moved_to)})
    elif Path(options.source).is_absolute() and not Path(options.source).exists():
        raise InputError(f"The data of the run {folder} is no longer at {options.source}.", remedy)
    changed = f"The data at {options.source} has changed since the run {folder} was trained."
    try:
        dataset = load_dataset(options)
    except InputError as error:
        if Path(options.source).is_absolute():
            raise InputError(f"{changed} {error.cause}", remedy) from error
        raise
    if dataset.fingerprint != manifest.simulation.data_fingerprint:
        raise InputError(changed, remedy)
    return dataset


def _load_weights(folder: Path, file: StoredFile) -> Weights:
    return safetensors.torch.load(fetch(folder, file))
