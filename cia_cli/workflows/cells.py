"""Many trainings in one folder, shared among processes. A sweep and a search are made of these."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cia_cli.base import files
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest
from cia_cli.base.parallel import team
from cia_cli.base.progress import Event, Listener, Step, silent
from cia_cli.base.runtime import Runtime
from cia_cli.data.named import locate
from cia_cli.federation.train import Watch, train_watched
from cia_cli.runs.manifest import write_json
from cia_cli.schema.documents.base import Document
from cia_cli.schema.profile import Profile, training_settings
from cia_cli.sources.opening import open_case
from cia_cli.sources.run_case import RunCase

PlannedT = TypeVar("PlannedT", bound="Planned")
R = TypeVar("R")


@dataclass(frozen=True)
class Planned:
    settings: dict[str, Any]
    profile: Profile
    """With the `settings` in it."""

    def folder_in(self, parent: Path) -> Path:
        """Named for what is trained, so that a changed grid finds the runs that it shares."""
        training = training_settings(self.profile)
        training["data.source"] = locate(training["data.source"])
        # 2 was the default once, and a default is no part of the name.
        if training.get("data.encoding") == 2:
            del training["data.encoding"]
        return parent / digest(training, list(self.profile.defence))[:12]

    def trained(self, run: Path, progress: Listener, watch: Watch | None = None) -> RunCase:
        """Trains it into `run`, or goes on with what is there."""
        train_watched(self.profile, self.settings, run, True, progress, watch)
        return open_case(run, None, None, progress, self.profile)


@contextmanager
def own_folder(index: Path, empty: Document) -> Iterator[None]:
    """Makes the folder of `index`, or takes it up again, and keeps other commands out of it."""
    if not index.exists():
        files.require_unused(index.parent, "Choose another folder with --out.")
    files.make_private_folder(index.parent)
    with files.sole_writer(index.parent):
        if not index.exists():
            write_json(index, empty)
        yield


def side_by_side(
    work: Callable[[PlannedT, Path, Listener], R],
    cells: Sequence[tuple[PlannedT, Path]],
    index: Path,
    progress: Listener,
) -> Iterator[R]:
    """`work` on each plan and its run's folder, in all the processes of a launch."""
    # Cells that differ only in their attacks share a run, and so cannot go side by side.
    if team.size() == 1 or len(cells) == 1 or len({run for _, run in cells}) < len(cells):
        return (work(*cell, steps_of(progress)) for cell in cells)
    runtime = Runtime.create(cells[0][0].profile.runtime)
    return team.share(partial(_in_any_process, work, index), cells, runtime)


def steps_of(progress: Listener) -> Listener:
    """Passes on the progress bars alone."""

    def steps_only(event: Event) -> None:
        if isinstance(event, Step):
            progress(event)

    return steps_only


def _in_any_process(
    work: Callable[[PlannedT, Path, Listener], R],
    index: Path,
    cell: tuple[PlannedT, Path],
    _: Runtime,
) -> R:
    """A run has one writer, which is the process that trains it."""
    if not index.exists():
        raise InputError(
            f"Another process of the launch cannot see the folder {index.parent}.",
            "Give --out on a disk that all the machines share.",
        )
    return work(*cell, silent)
