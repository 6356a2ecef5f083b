"""Reads and writes a run's manifest, round markers and mark of tampering. It needs no torch."""

from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from cia_cli.base.errors import DivergenceError, InputError
from cia_cli.base.files import read_versioned, write_atomically
from cia_cli.schema.documents.base import Part
from cia_cli.schema.documents.premises import Caveat
from cia_cli.schema.manifest import FORMAT_VERSION, Manifest, Metrics, RoundMarker

MANIFEST = "manifest.json"
MARKER = "round.json"
_TAMPERED = "malicious-server.json"


def round_folder(number: int) -> str:
    return f"rounds/{number:04d}"


def write_json(path: Path, part: Part) -> None:
    write_atomically(path, part.model_dump_json(indent=2).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(
            f"There is no run at {folder}: "
            + (f"it has no {MANIFEST}." if folder.exists() else "it does not exist."),
            "`cia runs` lists the runs, and `cia fl train` makes one.",
        )
    remedy = "Restore that file from a copy, or train or record a new run."
    return read_versioned(path, "format_version", FORMAT_VERSION, remedy, Manifest)


def require_sound(folder: Path, manifest: Manifest) -> None:
    if manifest.diverged_in is not None:
        raise DivergenceError(
            f"The run {folder} diverged in round {manifest.diverged_in}.",
            "Train a new run with a lower --set training.learning_rate=RATE.",
        )


def read_markers(folder: Path) -> list[RoundMarker]:
    """The stored rounds' markers in order, up to the first that is missing or unreadable."""
    markers: list[RoundMarker] = []
    for number, path in marker_paths(folder):
        try:
            marker = RoundMarker.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            break
        previous = number - 1 if marker.previous is None else marker.previous
        kept = bisect_right(markers, previous, key=lambda each: each.number)
        if marker.number != number or previous != (markers[kept - 1].number if kept else 0):
            break
        # A recorder that is short of disk takes a round out of the chain before it deletes it.
        markers[kept:] = [marker]
    return markers


def marker_paths(folder: Path) -> list[tuple[int, Path]]:
    paths = folder.glob(f"rounds/*/{MARKER}")
    return sorted((int(path.parent.name), path) for path in paths if path.parent.name.isdecimal())


def last_number(markers: Sequence[RoundMarker]) -> int:
    return markers[-1].number if markers else 0


def metrics_by_round(markers: Sequence[RoundMarker]) -> dict[int, Metrics]:
    return {marker.number: marker.metrics for marker in markers if marker.metrics}


def mark_tampered(run: Path, document: str) -> None:
    """Leaves the mark of a malicious server on the run."""
    write_atomically(run / _TAMPERED, document.encode())


def about_tampering(run: Path) -> list[Caveat]:
    said = (
        "A malicious server was played on this run, in a round of its own. The stored rounds are "
        f"an honest server's, and do not show what that one gets: see {_TAMPERED} in the run."
    )
    return [Caveat.of("malicious-server", said)] if (run / _TAMPERED).exists() else []
