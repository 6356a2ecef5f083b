"""Refuses data that is too large. Each limit is checked before the work that it bounds."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cia_cli.base.errors import InputError
from cia_cli.base.memory import free_memory
from cia_cli.base.runtime import Runtime
from cia_cli.base.settings import RuntimeOptions

MAX_ROWS = 5_000_000
MAX_CLASSES = 1000
MAX_FEATURES = 100_000
MAX_TEXT_BYTES = 2 * 10**9
MOST_HELD = 2 * 10**8
"""Decoded pictures of more bytes than this stream. All of CIFAR is less."""
# The records, the parts that training and the attacks select from them, and their work.
_COPIES_IN_USE = 3
# The process's own memory varies by more than this from moment to moment.
_NEGLIGIBLE = 2**22
_options: ContextVar[RuntimeOptions | None] = ContextVar("options", default=None)


@contextmanager
def within_budget(options: RuntimeOptions) -> Iterator[None]:
    """Data that is read inside the block has to fit `runtime.memory_gb`, if the CPU computes."""
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)


def is_held(size: int) -> bool:
    """Whether decoded pictures of that `size` stay in memory. They leave most of it to the work."""
    return size <= MOST_HELD and 2 * _COPIES_IN_USE * size <= _room(size)[0]


def require_rows(rows: int, where: object) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"{where} has {rows:,} records, and the limit is {MAX_ROWS:,}.", "Audit a sample of it."
        )


def require_text(size: int, what: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(
            f"{what} would take {size / 1e9:,.1f} GB, and the limit is "
            f"{MAX_TEXT_BYTES / 1e9:g} GB.",
            "Use fewer or smaller records.",
        )


def require_bytes(size: int, what: str) -> None:
    """For data of that `size`, before it is read into memory."""
    if size > _NEGLIGIBLE and size > (room := _room(size))[0]:
        raise InputError(
            f"{what} would take {size / 1e9:,.2f} GB. {room[1]}", "Use fewer or smaller records."
        )


def require_memory(size: int, what: str, remedy: str) -> None:
    """For encoded records of that `size`, before they are built."""
    room, said = _room(size)
    if _COPIES_IN_USE * size > room:
        raise InputError(
            f"{what} would take {size / 1e9:,.2f} GB, and about {_COPIES_IN_USE} times that in "
            f"use. {said}",
            remedy,
        )


def _room(size: int) -> tuple[int, str]:
    """The bytes that there are for data of that `size`, and a sentence that says so."""
    free, options = free_memory(), _options.get()
    if options and options.memory_gb and size > _NEGLIGIBLE:
        runtime = Runtime.create(options)
        if not runtime.accelerated and (left := runtime.room) < free:
            return left, f"runtime.memory_gb leaves only {left / 1e9:,.2f} GB."
    return free, f"Only {free / 1e9:,.2f} GB of memory are free."
