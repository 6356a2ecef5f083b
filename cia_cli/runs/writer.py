"""Stores a stream of rounds in a run folder."""

import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Any

from cia_cli.base.files import UNFINISHED_PREFIX, make_private_folder, require_unused, sole_writer
from cia_cli.base.version import __version__
from cia_cli.core.stream import Round
from cia_cli.core.truth import Truth
from cia_cli.runs.manifest import (
    MANIFEST,
    MARKER,
    last_number,
    marker_paths,
    read_manifest,
    read_markers,
    round_folder,
    write_json,
)
from cia_cli.runs.stored import is_intact, store
from cia_cli.runs.tensor_files import base_for, store_weights
from cia_cli.runs.truth_table import encode_truth
from cia_cli.schema.manifest import FORMAT_VERSION, Manifest, Metrics, RoundMarker, StoredUpdate

TAKEN_REMEDY = "Choose another --out. If it is an unfinished run, add --resume."
_LIBRARIES = ("torch", "numpy", "safetensors", "pyarrow", "pillow")


def new_manifest(**origin: Any) -> Manifest:
    libraries = {"cia": __version__} | {name: version(name) for name in _LIBRARIES}
    return Manifest(created=datetime.now(UTC), libraries=libraries, **origin)


@dataclass
class RunWriter:
    """Get one from `create_run` or `reopen_run`, which hold the folder's lock."""

    folder: Path
    manifest: Manifest
    markers: list[RoundMarker]

    def attach_truth(self, truth: Truth) -> None:
        self.amend(records=store(self.folder, "records.parquet", encode_truth(truth)))

    def append(self, round: Round, metrics: Metrics | None, keep: Container[str]) -> None:
        """Stores the round, with the updates of the clients in `keep`."""
        prefix = round_folder(round.number)
        if (self.folder / prefix).exists():
            shutil.rmtree(self.folder / prefix)
        (self.folder / prefix).mkdir(parents=True)

        start, result = round.start(), round.result()
        previous = self.markers[-1].result if self.markers else None
        base = base_for(self.folder, f"{prefix}/base.safetensors", start, result, previous)
        put = partial(store_weights, self.folder, base=base, twin=None)

        # Files are named by place, since a client's name may be any text.
        updates = tuple(
            StoredUpdate(
                client=sent.client,
                count=sent.count,
                kind=sent.kind,
                stage=sent.stage,
                file=put(f"{prefix}/update-{n:04d}", sent.load()) if sent.client in keep else None,
            )
            for n, sent in enumerate(round.updates)
        )
        marker = RoundMarker(
            number=round.number,
            previous=last_number(self.markers),
            start=put(f"{prefix}/start", start, twin=previous),
            result=put(f"{prefix}/result", result),
            participants=round.participants,
            updates=updates,
            metrics=metrics,
        )
        write_json(self.folder / prefix / MARKER, marker)
        self.markers.append(marker)

    def discard_later_rounds(self) -> None:
        """Withdraws the rounds after the last sound one, so that old and new cannot mix."""
        self.amend(rounds=None)
        for number, marker in marker_paths(self.folder):
            if number > last_number(self.markers):
                marker.unlink()

    def shrink(self, limit: int) -> None:
        """Brings the run within so many bytes. The oldest updates go first, then the oldest rounds.

        The latest round's models stay. Markers change first, so a crash leaves a sound run.
        """
        excess = self._stored_bytes() - limit
        for place, marker in enumerate(self.markers):
            if excess > 0 and (files := [update.file for update in marker.updates if update.file]):
                bare = tuple(update.model_copy(update={"file": None}) for update in marker.updates)
                self.amend_marker(place, updates=bare)
                for file in files:
                    (self.folder / file.path).unlink()
                    excess -= file.size
        while len(self.markers) > 1 and self._stored_bytes() > limit:
            self.amend_marker(1, previous=0)
            self._remove(self.markers.pop(0))

    def finish(self) -> None:
        self.amend(rounds=last_number(self.markers))

    def amend(self, **changes: object) -> None:
        changes["format_version"] = FORMAT_VERSION
        self.manifest = self.manifest.model_copy(update=changes)
        write_json(self.folder / MANIFEST, self.manifest)

    def amend_marker(self, place: int, **changes: object) -> None:
        marker = self.markers[place].model_copy(update=changes)
        write_json(self.folder / round_folder(marker.number) / MARKER, marker)
        self.markers[place] = marker

    def _stored_bytes(self) -> int:
        return sum({f.path: f.size for marker in self.markers for f in marker.files()}.values())

    def _remove(self, marker: RoundMarker) -> None:
        """Its result may be the next round's start, and then outlives it by one removal."""
        (self.folder / round_folder(marker.number) / MARKER).unlink()
        for file in {*marker.files()} - {file for later in self.markers for file in later.files()}:
            path = self.folder / file.path
            path.unlink()
            if not any(path.parent.iterdir()):
                shutil.rmtree(path.parent)


@contextmanager
def create_run(folder: Path, manifest: Manifest) -> Iterator[RunWriter]:
    require_unused(folder, TAKEN_REMEDY)
    make_private_folder(folder)
    with sole_writer(folder):
        # Another command may have started and finished a manifest since the first look.
        require_unused(folder, TAKEN_REMEDY)
        write_json(folder / MANIFEST, manifest)
        yield RunWriter(folder, manifest, [])


@contextmanager
def reopen_run(folder: Path) -> Iterator[RunWriter]:
    """A writer that goes on after the last round whose files are all intact."""
    with sole_writer(folder):
        # In a complete run, such a file may be that of an audit under way.
        if read_manifest(folder).rounds is None:
            for leftover in folder.glob(f"{UNFINISHED_PREFIX}*"):
                leftover.unlink()
        intact = cache(partial(is_intact, folder))
        sound = takewhile(lambda marker: all(map(intact, marker.files())), read_markers(folder))
        yield RunWriter(folder, read_manifest(folder), list(sound))
