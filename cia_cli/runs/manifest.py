"""The JSON files of a run folder. docs/run-format.md describes them; none needs torch to read."""

import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError, model_validator

from cia_cli.documents.base import Figure, Part
from cia_cli.documents.defences import DefenceUse
from cia_cli.errors import DivergenceError, InputError
from cia_cli.files import write_atomically
from cia_cli.hookspecs import ViewName
from cia_cli.profile import Profile

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MARKER = "round.json"

UpdateKind = Literal["weights", "gradient"]
UpdateStage = Literal["before_defence", "after_defence"]


class Architecture(Part):
    name: str
    """A built-in model, one of torchvision's, or a reference to the user's code."""
    input_shape: tuple[int, ...]
    classes: int
    vocabulary: int | None = None
    output: Literal["logits", "probabilities"] = "logits"


class StoredFile(Part):
    path: Annotated[str, Field(pattern=r"^(rounds/\d+/)?[\w-]+\.(safetensors|parquet)$")]
    """Relative to the run folder, which the pattern keeps it from leaving."""
    size: int
    sha256: str

    def holds(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


class Simulation(Part):
    """What a run knows only if `cia` trained it."""

    profile: Profile
    data_fingerprint: str
    hardware: str
    rounds: int | None = None
    """The rounds planned, which may follow from a number of epochs. Null: as in the profile."""

    @property
    def rounds_planned(self) -> int:
        return self.rounds or self.profile.federation.rounds


class Recording(Part):
    """What a run knows only if it was recorded from the user's own training."""

    source: str
    model: str | None = None
    preprocess: str | None = None
    view: ViewName = "server"
    """`model` for a file of weights. A recording with no updates has no server's view either."""
    problems: tuple[str, ...] = ()
    """What the recorder could not do. Every audit repeats these."""


class Manifest(Part):
    format_version: int = FORMAT_VERSION
    created: datetime
    libraries: dict[str, str]
    architecture: Architecture | None = None
    simulation: Simulation | None = None
    recording: Recording | None = None
    """A run has either this, or the two before it."""
    defences: tuple[DefenceUse, ...] = ()
    records: StoredFile | None = None
    """The table of roles and owners, once it is attached."""
    rounds: int | None = None
    """The number of the last round, once the run is complete."""
    diverged_in: int | None = None
    """The round that ended the run, if training blew up."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> "Manifest":
        if bool(self.simulation and self.architecture) == bool(self.recording):
            raise ValueError("a run is either simulated or recorded")
        return self


class Metrics(Part):
    """Of a round's resulting global model."""

    loss: float
    train_accuracy: Figure
    test_accuracy: Figure


class StoredUpdate(Part):
    client: str
    count: int
    kind: UpdateKind
    stage: UpdateStage
    file: StoredFile | None
    """None if the update was not kept."""


class RoundMarker(Part):
    """Written last. A round counts once its marker is in place."""

    number: int
    previous: int | None = None
    """The stored round before it, or 0 if there is none. Null: the one right before."""
    start: StoredFile
    result: StoredFile
    participants: tuple[str, ...]
    updates: tuple[StoredUpdate, ...]
    metrics: Metrics | None
    """Null in a recorded run."""
    accuracy: float | None = None
    """That of the result on held-out records, as a recorded training reported it."""

    def files(self) -> list[StoredFile]:
        return [self.start, self.result, *(update.file for update in self.updates if update.file)]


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
    content = path.read_bytes()
    try:
        # The version comes first: a newer manifest need not have today's keys.
        version = json.loads(content)["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"The run {folder} has format {version}, which is newer than the format "
                f"{FORMAT_VERSION} that this cia reads.",
                "Upgrade cia to open it.",
            )
        return Manifest.model_validate_json(content)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The run {folder} is damaged: its {MANIFEST} is truncated or malformed.",
            "Restore that file from a copy, or train a new run.",
        ) from error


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
        if marker.number != number or previous not in (0, last_number(markers)):
            break
        # A recorder that is short of disk cuts off the oldest rounds before it deletes them.
        del markers[: 0 if previous else len(markers)]
        markers.append(marker)
    return markers


def marker_paths(folder: Path) -> list[tuple[int, Path]]:
    paths = folder.glob(f"rounds/*/{MARKER}")
    return sorted((int(path.parent.name), path) for path in paths if path.parent.name.isdecimal())


def last_number(markers: Sequence[RoundMarker]) -> int:
    return markers[-1].number if markers else 0


def metrics_by_round(markers: Sequence[RoundMarker]) -> dict[int, Metrics]:
    return {marker.number: marker.metrics for marker in markers if marker.metrics}
