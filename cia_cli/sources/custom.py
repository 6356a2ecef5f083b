"""Sources that plugins bring: anything that can be written down as rounds of a training."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from cia_cli.base.errors import InputError
from cia_cli.base.files import user_path
from cia_cli.recording.recorder import Recorder
from cia_cli.runs.manifest import MANIFEST
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.registry import installed
from cia_cli.sources.run_case import RunCase


class Source(ABC):
    """A thing that `cia audit PATH` takes. Subclass it, and return one from `register_sources`."""

    name: ClassVar[str]
    """What the report says that the run was recorded from. It must not change."""

    @abstractmethod
    def takes(self, path: Path) -> bool:
        """Whether the file or folder at `path` is one of this source's."""

    @abstractmethod
    def record(self, path: Path, recorder: Recorder) -> None:
        """Gives the `recorder` the rounds that `path` holds."""

    def premises(self, case: RunCase) -> Iterable[Premise]:
        """What is known of the `case` by construction, and what this source leaves open."""
        return ()


def source_of(path: str | Path) -> Source | None:
    """A run needs none."""
    if (found := user_path(path)).exists() and not (found / MANIFEST).exists():
        return next((each for each in installed().sources if each.takes(found)), None)
    return None


def run_of_source(source: Source, path: str | Path, out: str | Path | None) -> Path:
    """The folder is removed if the source fails, so that the command can be repeated."""
    recorder = Recorder(out, source=source.name)
    if recorder.folder is None:
        raise InputError(" ".join(recorder.problems), "Give another --out.")
    try:
        with recorder:
            source.record(user_path(path), recorder)
        return recorder.folder
    except BaseException:
        shutil.rmtree(recorder.folder)
        raise


def with_own_premises(case: RunCase) -> RunCase:
    """What a source knows by construction takes no further evidence, unless that speaks against."""
    recording = case.run.manifest.recording
    sources = (each for each in installed().sources if recording and each.name == recording.source)
    own = [premise for source in sources for premise in source.premises(case)]
    known = {premise.name for premise in own if premise.status == "known"}
    kept = (each for each in case.premises if each.status != "open" or each.name not in known)
    return replace(case, premises=(*kept, *own))
