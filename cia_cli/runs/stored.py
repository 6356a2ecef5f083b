"""A run's files, written with a checksum and read against it."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.runs.manifest import MARKER, last_number, read_manifest, round_folder
from cia_cli.schema.manifest import RoundMarker, StoredFile


def store(folder: Path, path: str, content: bytes) -> StoredFile:
    write_atomically(folder / path, content)
    return StoredFile(path=path, size=len(content), sha256=hashlib.sha256(content).hexdigest())


def fetch(folder: Path, file: StoredFile) -> bytes:
    _require_whole(folder, file)
    content = (folder / file.path).read_bytes()
    if not file.holds(content):
        raise damaged(folder, f"{file.path} does not match its checksum")
    return content


def is_intact(folder: Path, file: StoredFile) -> bool:
    try:
        fetch(folder, file)
    except InputError:
        return False
    return True


def require_all_rounds(folder: Path, rounds: int, markers: list[RoundMarker]) -> None:
    """The check that costs no reading: every round's files are there, at their sizes."""
    if (last := last_number(markers)) < rounds:
        begun = (int(each.name) for each in folder.glob("rounds/*") if each.name.isdecimal())
        sparse = any(marker.number > place for place, marker in enumerate(markers, start=1))
        number = min((n for n in begun if n > last), default=rounds) if sparse else last + 1
        raise damaged(folder, f"{round_folder(number)}/{MARKER} is missing or truncated")
    for marker in markers:
        for file in marker.files():
            _require_whole(folder, file)


def require_readable(folder: Path, markers: Sequence[RoundMarker]) -> None:
    """Otherwise a file of someone else's would end an audit when an attack came to read it."""
    for path in {folder / file.path for marker in markers for file in marker.files()}:
        try:
            path.open("rb").close()
        except PermissionError as error:
            remedy = "Ask the run's owner to let you read all of it."
            raise InputError(f"You may not read {path}.", remedy) from error


def _require_whole(folder: Path, file: StoredFile) -> None:
    path = folder / file.path
    if not path.is_file():
        raise damaged(folder, f"{file.path} is missing")
    if (size := path.stat().st_size) != file.size:
        state = "truncated" if size < file.size else "too long"
        raise damaged(folder, f"{file.path} is {state} ({size:,} of {file.size:,} bytes)")


def resume_command(folder: Path) -> str:
    return f"cia fl train --resume --out {shlex.quote(str(folder))}"


def damaged(folder: Path, problem: str) -> InputError:
    again = f"train the damaged part again: {resume_command(folder)}"
    if read_manifest(folder).recording:
        again = "record the training again."
    remedy = f"Restore it from a copy, or {again}"
    return InputError(f"The run {folder} is damaged: {problem}.", remedy)
