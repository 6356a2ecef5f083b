"""Refuses data that is too large. Each limit is checked before the work that it bounds."""

from cia_cli.base.errors import InputError
from cia_cli.base.memory import free_memory

MAX_ROWS = 5_000_000
MAX_CLASSES = 1000
MAX_FEATURES = 100_000
MAX_BYTES = 16 * 10**9
MAX_TEXT_BYTES = 2 * 10**9
# The records, the parts that training and the attacks select from them, and their work.
_COPIES_IN_USE = 3


def require_rows(rows: int, where: object) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"{where} has {rows:,} records, and the limit is {MAX_ROWS:,}.", "Audit a sample of it."
        )


def require_bytes(size: int, what: str, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB, and the limit is {limit / 1e9:g} GB.",
            "Use fewer or smaller records.",
        )


def require_memory(size: int, what: str, remedy: str) -> None:
    """For encoded records of that `size`, before they are built."""
    require_bytes(size, what)
    if _COPIES_IN_USE * size > (free := free_memory()):
        raise InputError(
            f"{what} would take {size / 1e9:,.2f} GB, and about {_COPIES_IN_USE} times that in "
            f"use. Only {free / 1e9:,.2f} GB of memory are free.",
            remedy,
        )
