"""Where the reports and plots of a run go: into it, unless it is read-only or the user says."""

import hashlib
from pathlib import Path

from cia_cli.base.errors import InputError
from cia_cli.base.files import (
    is_writable,
    make_private_folder,
    require_unused,
    runs_root,
    user_path,
    write_atomically,
)
from cia_cli.base.progress import Listener, Note
from cia_cli.runs.manifest import read_manifest

CONTROL = "control"
_MARK = ".run"


def outputs_elsewhere(run: Path) -> Path:
    """The usual place for those of a read-only run. A later command finds them there."""
    return runs_root() / "outputs" / f"{run.resolve().name}-{_identity(run)}"


def output_folder(run: Path, out: str | Path | None, listener: Listener) -> Path:
    """Makes it, so that a place that cannot be written to is refused before the work."""
    identity = _identity(run)
    if out is None or user_path(out).resolve() == run.resolve():
        if is_writable(run) and is_writable(run / CONTROL):
            return run
        if not is_writable(folder := outputs_elsewhere(run)):
            raise InputError(
                f"Neither the run {run} nor the runs folder {runs_root()} can be written to.",
                "Set CIA_RUNS to a folder that can. An audit or an attack also takes --out DIR.",
            )
        listener(Note(f"The run cannot be written to, so the results go to {folder}"))
    elif not _is_marked(folder := user_path(out), identity):
        require_unused(folder, "Give --out a new folder, or one with this run's earlier results.")
    make_private_folder(folder)
    write_atomically(folder / _MARK, identity.encode())
    return folder


def _is_marked(folder: Path, identity: str) -> bool:
    return (folder / _MARK).is_file() and (folder / _MARK).read_bytes() == identity.encode()


def _identity(run: Path) -> str:
    """Another run may come to have the same path, and a copy may be given other records."""
    named = f"{read_manifest(run).created.isoformat()} {run.resolve()}"
    return hashlib.sha256(named.encode(errors="replace")).hexdigest()[:12]
