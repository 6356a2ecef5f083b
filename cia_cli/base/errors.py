"""Errors that reach the user as one message, with a cause and a remedy."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

_LONGEST_REASON = 300


class CiaError(Exception):
    """The work failed. `cause` says why, and `remedy` what to do about it."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class InputError(CiaError):
    """The user's options, files or settings cannot be used."""

    exit_code = 2


class DivergenceError(InputError):
    """Training blew up. The same settings would do so again."""


class NotApplicableError(InputError):
    """An attack cannot work on this run. An audit lists it as skipped."""


class UnfaithfulError(InputError):
    """The model does not do here what it did in training, so no figure could be trusted."""


class WorkerError(CiaError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "A worker process died or was stopped, perhaps for lack of memory.",
            "Finished work is kept. Run the command again, with --resume if it trains. "
            "--set runtime.workers=1 takes less memory.",
        )


class GateError(CiaError):
    """A --fail-above limit cannot be judged."""

    exit_code = 3


@contextmanager
def refusing(cause: str, remedy: str, *failures: type[Exception]) -> Iterator[None]:
    """Turns those `failures` of the block into a message, with their reason after the `cause`."""
    try:
        yield
    except failures as error:
        reason = " ".join(str(error).split())[:_LONGEST_REASON].rstrip(".")
        raise InputError(f"{cause}: {reason}.", remedy) from error


def unknown_name(what: str, name: str, choices: Iterable[str], otherwise: str = "") -> InputError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    known = sorted(choices)
    nearest = [each for each in known if each.casefold() == name.casefold()]
    nearest = nearest or get_close_matches(name, known, n=1)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    listing = f"Choose from: {', '.join(known)}." if known else "There is none to choose from."
    return InputError(f"Unknown {what} '{name}'.", f"{hint}{listing} {otherwise}".rstrip())


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
