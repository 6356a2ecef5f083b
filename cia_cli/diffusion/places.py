"""Where the text-to-image commands write."""

from itertools import count
from pathlib import Path

from cia_cli.base.files import make_private_folder, new_folder, require_unused, runs_root, user_path


def home() -> Path:
    return runs_root() / "t2i"


def cache_folder() -> Path:
    make_private_folder(home())
    return home() / "cache"


def check_output(out: str | Path | None) -> None:
    """Refuses, before the work, an `--out` that `output_folder` would refuse after it."""
    if out is not None:
        require_unused(user_path(out), "Choose another folder with --out, or delete that one.")
        make_private_folder(user_path(out))


def output_folder(out: str | Path | None, kind: str) -> Path:
    """An empty private folder: `out`, or the next of `kind-1`, `kind-2` and so on."""
    check_output(out)
    if out is not None:
        return user_path(out)
    make_private_folder(home())
    return new_folder(home() / f"{kind}-{number}" for number in count(1))
