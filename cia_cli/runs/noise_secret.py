"""The secret from which a run's defences draw their noise. No other file holds anything of it."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from cia_cli.base.errors import InputError, NotApplicableError
from cia_cli.core.truth import Truth

SECRET_FILE = "noise.secret"
_BYTES = 32


@dataclass(frozen=True)
class RemovedSecret:
    """Stands in for the secret of a finished run whose file has been removed."""

    folder: Path
    truth: Truth
    """As the run stored it. Which records were ever drawn can depend on the secret."""


def new_secret() -> bytes:
    return secrets.token_bytes(_BYTES)


def read_secret(folder: Path) -> bytes | None:
    """None if the file has been removed, or if its owner keeps it from this user."""
    try:
        secret = (path := folder / SECRET_FILE).read_bytes()
    except (FileNotFoundError, PermissionError):
        return None
    if len(secret) != _BYTES:
        raise InputError(
            f"{path} is damaged: it has {len(secret):,} bytes in place of {_BYTES}.",
            "Restore it from a copy, or delete it: the run can be audited without it.",
        )
    return secret


def needs_secret(folder: Path) -> NotApplicableError:
    return NotApplicableError(
        f"The training of {folder} cannot be resumed or played again: its noise was drawn from "
        f"the file {SECRET_FILE}, which has been removed or may not be read.",
        "Put that file back, or train a new run.",
    )
