"""Finds, names and lists the runs under the runs folder."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path

from cia_cli.base.errors import InputError
from cia_cli.base.files import new_folder, runs_root, user_path
from cia_cli.base.progress import Listener, Note
from cia_cli.runs.manifest import MANIFEST, last_number, read_manifest, read_markers
from cia_cli.runs.stored import require_all_rounds
from cia_cli.schema.documents.listings import RunEntry, RunsDocument


def reserve_run_folder(source: str) -> Path:
    """Makes an empty folder, named for the time and the data, that no other command will get."""
    label = re.sub(r"\W+", "-", Path(source.rpartition(".py:")[0] or source).stem)[:40]
    return new_folder(_numbered(runs_root() / f"{datetime.now():%Y%m%d-%H%M%S}-{label}"))


def unused_name(folder: Path) -> Path:
    """That path, or the first of NAME-2, NAME-3 and so on that holds nothing."""
    names = _numbered(folder)
    return next(n for n in names if not n.exists() or (n.is_dir() and not any(n.iterdir())))


def _numbered(folder: Path) -> Iterator[Path]:
    return chain([folder], (folder.with_name(f"{folder.name}-{n}") for n in count(2)))


def list_runs() -> RunsDocument:
    """Newest first. A run that cannot be read is listed with the reason."""
    entries = [_entry(path.parent) for path in runs_root().glob(f"*/{MANIFEST}")]
    return RunsDocument(runs=sorted(entries, key=lambda entry: entry.created, reverse=True))


def find_run(run: str | Path | None, listener: Listener) -> Path:
    """The run at a path or of a name under the runs folder; by default the newest complete one."""
    if run is not None:
        folder = user_path(run)
        return runs_root() / run if not folder.exists() and (runs_root() / run).is_dir() else folder
    # A damaged run is chosen and then refused: passing over it would audit another model.
    for entry in list_runs().runs:
        if entry.state not in ("unfinished", "diverged"):
            listener(Note(f"Using the newest run, {entry.run}"))
            return Path(entry.run)
        listener(Note(f"Passing over {entry.run}, which is {entry.state}."))
    raise InputError(
        f"There is no complete run under {runs_root()}.",
        "Make one with `cia fl train`, or name one with --run DIR.",
    )


def require_run_or_training(
    run: str | Path | None, profile: str | Path | None, resume: bool
) -> None:
    if run is not None and (profile or resume):
        raise InputError(
            "--profile and --resume are for training, and a run is given.",
            "Leave out either them or the run.",
        )
    if run == "":
        raise InputError("The run's name is empty.", "Name one; `cia runs` lists them.")


def newest_unfinished_run() -> Path:
    for entry in list_runs().runs:
        if entry.state == "unfinished" and entry.rounds_planned:
            return Path(entry.run)
    raise InputError(
        f"There is no unfinished run under {runs_root()} to resume.",
        "Name one with --out DIR. To start a new one, run this again without --resume.",
    )


def _entry(folder: Path) -> RunEntry:
    try:
        manifest = read_manifest(folder)
    except (InputError, OSError) as error:
        changed = datetime.fromtimestamp((folder / MANIFEST).stat().st_mtime, UTC)
        return RunEntry(run=str(folder), created=changed, state="unreadable", problem=str(error))
    markers = read_markers(folder)
    simulation, metrics = manifest.simulation, markers[-1].metrics if markers else None
    entry = RunEntry(
        run=str(folder),
        created=manifest.created,
        state="unfinished" if manifest.rounds is None else "complete",
        data=simulation.profile.data.source if simulation else "recorded",
        clients=len({client for marker in markers for client in marker.participants}),
        rounds=last_number(markers),
        rounds_planned=simulation.rounds_planned if simulation else manifest.rounds,
        test_accuracy=metrics.test_accuracy if metrics else None,
    )
    if manifest.diverged_in is not None:
        return entry.model_copy(update={"state": "diverged"})
    if manifest.rounds is not None:
        try:
            require_all_rounds(folder, manifest.rounds, markers)
        except InputError as error:
            return entry.model_copy(update={"state": "damaged", "problem": str(error)})
    return entry
