"""Private folders, and writes that a crash cannot leave half done."""

import csv
import io
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from filelock import FileLock, Timeout

from cia_cli.base.errors import InputError, is_full_disk

if TYPE_CHECKING:
    from pydantic import BaseModel

ModelT = TypeVar("ModelT", bound="BaseModel")

LOCK = ".lock"
UNFINISHED_PREFIX = ".writing-"


def runs_root() -> Path:
    """Where output goes unless a command is told otherwise."""
    return Path(os.environ.get("CIA_RUNS") or "runs")


def user_path(path: str | Path) -> Path:
    # Path.expanduser raises on a name such as ~draft.csv.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds all of `content`, or is as it was. Only the user can read it."""
    with draft_of(path) as draft:
        draft.write_bytes(content)
        put_in_place(draft, path)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A private file beside that `path`. It is deleted unless it has been put in place."""
    descriptor, name = tempfile.mkstemp(prefix=UNFINISHED_PREFIX, dir=path.parent)
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def put_in_place(draft: Path, path: Path) -> None:
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(path)


def is_writable(folder: Path, name: str | None = None) -> bool:
    """Whether any file, or the one of that `name`, can be made or replaced in that folder.

    The folder need not exist yet. It is tried, since a mode says nothing of a read-only disk.
    """
    try:
        tempfile.TemporaryFile(dir=(nearest := _nearest(folder))).close()
        status = nearest.stat()
        if nearest != folder.absolute() or not status.st_mode & stat.S_ISVTX:
            return True
        # In a sticky folder, a file can be replaced only by its owner or the folder's.
        owners = {each.lstat().st_uid for each in nearest.iterdir() if name in (None, each.name)}
        return status.st_uid == os.geteuid() or owners <= {os.geteuid()}
    except OSError as error:
        return is_full_disk(error)


def _nearest(path: Path) -> Path:
    """That path, or else the last on the way to it that exists."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def replaceable_file(path: str | Path, flag: str, kind: str, opening: str) -> Path:
    """Checks an output's path before the work. Only a file with that `opening` is overwritten."""
    path = user_path(path)
    if not (path.parent.is_dir() and is_writable(path.parent, path.name)):
        raise InputError(
            f"The folder of {flag} {path} does not exist, or cannot be written to.",
            "Make it, or give another path.",
        )
    if not path.exists():
        return path
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(opening)).decode("latin-1") in (opening, ""):
                return path
    raise InputError(
        f"{flag} {path} exists and is not {kind}.",
        "Give another path, so that it is not overwritten.",
    )


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Text that a spreadsheet would run as a formula is quoted."""

    def cell(value: object) -> object:
        risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{value}" if risky else value

    content = io.StringIO()
    csv.writer(content).writerows(map(cell, row) for row in rows)
    return content.getvalue().encode()


def make_private_folder(folder: Path) -> None:
    """Makes a folder that only the user can enter and that git ignores."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        write_atomically(folder / ".gitignore", b"*\n")
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {folder}: {error.strerror}.",
            "Choose another place with --out or CIA_RUNS.",
        ) from error


def require_unused(folder: Path, remedy: str) -> None:
    """Refuses a path that holds anything but what an interrupted start leaves behind."""

    def is_scaffold(entry: Path) -> bool:
        if entry.name == ".gitignore":
            return entry.read_bytes() == b"*\n"
        return entry.name == LOCK or entry.name.startswith(UNFINISHED_PREFIX)

    if folder.exists() and not (folder.is_dir() and all(map(is_scaffold, folder.iterdir()))):
        raise InputError(f"{folder} is taken: it exists and is not an empty folder.", remedy)


def require_disk(folder: Path, needed: int, remedy: str) -> None:
    """Refuses to start writing `needed` bytes under `folder` if they would not fit."""
    folder, free = folder.absolute(), shutil.disk_usage(_nearest(folder)).free
    if needed > free:
        raise InputError(
            f"Too little disk: {folder} needs {needed / 1e6:,.0f} MB "
            f"and {free / 1e6:,.0f} MB are free.",
            remedy,
        )


def sole_writer(folder: Path) -> AbstractContextManager[object]:
    """Holds the folder's lock for a `with` block. The system releases it if the process dies."""
    if not is_writable(folder):
        raise InputError(f"Cannot write to the folder {folder}.", "Go on with a copy of it.")
    try:
        return FileLock(folder / LOCK, blocking=False).acquire()
    except Timeout as error:
        raise InputError(
            f"Another command is writing to {folder}.", "Wait for it to end, or stop it."
        ) from error


def new_folder(names: Iterable[Path]) -> Path:
    """Makes the first of them that does not exist, so that no other command gets it."""
    for folder in names:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            break
    return folder


def read_versioned(path: Path, key: str, newest: int, remedy: str, model: type[ModelT]) -> ModelT:
    """The version is read first, since a newer file need not have today's keys."""
    try:
        if (version := json.loads(content := path.read_bytes()).get(key, newest)) > newest:
            cause = f"{path} has format {version}, which is newer than this cia's {newest}."
            raise InputError(cause, "Upgrade cia to open it.")
        return model.model_validate_json(content)
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{path} is damaged: it is truncated or malformed.", remedy) from error
