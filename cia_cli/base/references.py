"""Users' code, named as `package.module:name` or `path.py:name`.

A run may come from anyone, so what its manifest names is imported only once the user has named
it too, or has confirmed it.
"""

import hashlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from cia_cli.base.errors import CiaError, InputError
from cia_cli.base.files import user_path

HUB_PREFIX = "hf:"
_REMEDY = "Correct that code, or the reference to it."
_REFERENCE = re.compile(r"(?!timm:|hf:)(?P<home>.+\.py|[\w.]+):(?P<name>[^\W\d][\w.]*)")


@dataclass
class Trust:
    named: set[str] = field(default_factory=set)
    everything: bool = False
    """Whether the user has confirmed what a run names."""
    plugins: tuple[Path, ...] = ()
    """The plugin files that the user has named."""


trust = Trust()


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def is_on_hub(model: str) -> bool:
    return model.startswith(HUB_PREFIX)


def anchored(text: str) -> str:
    """A reference to a file or a model's folder, in a form that holds from any directory."""
    if is_on_hub(text) and (folder := user_path(text.removeprefix(HUB_PREFIX))).is_dir():
        return f"{HUB_PREFIX}{folder.resolve()}"
    if (match := _REFERENCE.fullmatch(text)) and match["home"].endswith(".py"):
        return f"{user_path(match['home']).resolve()}:{match['name']}"
    return text


def named_by_user(text: str) -> str:
    trust.named.add(anchored(text))
    return anchored(text)


@contextmanager
def trusting(everything: bool) -> Iterator[None]:
    """Inside the block, `everything` confirms whatever a run names."""
    before = trust.everything
    trust.everything = before or everything
    try:
        yield
    finally:
        trust.everything = before


def load_reference(reference: str, flag: str) -> Any:
    if (match := _REFERENCE.fullmatch(reference)) is None:
        raise InputError(
            f"{flag} '{reference}' does not name code.",
            "Write it as package.module:name or path.py:name.",
        )
    if not (trust.everything or reference in trust.named):
        raise InputError(
            f"The run names the code {reference}, and importing it would run it.",
            f"If you trust it, name it again with {flag}, or add --trust.",
        )
    home = match["home"]
    with users_code(f"Importing {reference}"):
        if home.endswith(".py"):
            return attrgetter(match["name"])(import_file(Path(home)))
        _add_to_path(Path.cwd())
        return attrgetter(match["name"])(import_module(home))


def import_file(path: Path) -> ModuleType:
    """Imports it once for each content. It can import the files beside it."""
    name = "cia_user_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError(f"{path} is not a Python file")
        _add_to_path(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def users_code(doing: str, remedy: str = _REMEDY) -> Iterator[None]:
    """Turns whatever the block raises into a message that says where it came from."""
    try:
        yield
    except CiaError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = ("site-packages", "<frozen", "importlib", "contextlib", str(Path(__file__).parent))
        theirs = [frame for frame in frames if not any(part in frame.filename for part in ours)]
        where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        kind, reason = type(error).__name__, " ".join(str(error).split()).rstrip(".")[:500]
        raise InputError(f"{doing} failed{where}: {kind}: {reason}.", remedy) from error


def _add_to_path(folder: Path) -> None:
    # Last, so that a user's file cannot stand in for a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def source_of(name: str | None, flag: str) -> list[bytes]:
    """For cache keys: the file that defines a reference, which can change under its name."""
    if not (name and is_reference(name)):
        return []
    home = sys.modules.get(getattr(load_reference(name, flag), "__module__", ""))
    named = name.rpartition(":")[0]
    files = {getattr(home, "__file__", None) or "", named if named.endswith(".py") else ""}
    return [Path(file).read_bytes() for file in sorted(files) if Path(file).is_file()]
