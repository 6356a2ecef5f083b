"""Events that computation emits, so that it need not know what shows them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """`done` of a task's `total` steps are finished."""

    task: str
    done: int
    total: int


@dataclass(frozen=True)
class Note:
    """Something that the user should read."""

    text: str


@dataclass(frozen=True)
class Partial:
    """The results so far. Each one replaces the one before."""

    results: object


Event = Step | Note | Partial
Listener = Callable[[Event], None]


def silent(event: Event) -> None:
    """The listener that shows nothing."""


def track(items: Iterable[T], task: str, total: int, listener: Listener) -> Iterator[T]:
    """Yields `items`, and reports each as done when the next is asked for."""
    listener(Step(task, 0, total))
    for done, item in enumerate(items, start=1):
        yield item
        listener(Step(task, done, total))


def without_rounds(progress: Listener) -> Listener:
    """Holds back the training's own table, which the attack's replaces."""
    return lambda event: None if isinstance(event, Partial) else progress(event)


_relayed: ContextVar[Listener] = ContextVar("listener", default=silent)


def relay(event: Event) -> None:
    """The listener for plugins. It holds nothing, while the real one may know the truth."""
    _relayed.get()(event)


@contextmanager
def relaying_to(listener: Listener) -> Iterator[None]:
    token = _relayed.set(listener)
    try:
        yield
    finally:
        _relayed.reset(token)


def roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
