"""Shows progress events on stderr: live on a terminal, as plain lines in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from cia_cli.base.names import spelt_out
from cia_cli.base.progress import Event, Listener, Note, Step
from cia_cli.display.console import console, text

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def watch(
    render: Callable[[Any], RenderableType] | None = None,
    line: Callable[[Any], str] | None = None,
) -> Iterator[Listener]:
    """A listener. Partial results go through `render` on a terminal and `line` in a pipe."""
    stderr = console(stderr=True)
    # What a user's code prints must not get into the JSON.
    with redirect_stdout(sys.stderr):
        if stderr.is_interactive:
            with Live(console=stderr, transient=True, redirect_stdout=False) as live:
                yield _Screen(live, render)
        else:
            yield _Lines(stderr, line)


class _Screen:
    def __init__(self, live: Live, render: Callable[[Any], RenderableType] | None) -> None:
        self.live = live
        self.render = render
        self.tasks: dict[str, TaskID] = {}
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            speed_estimate_period=600,
        )
        live.update(self.bars)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            self.live.console.print(text(spelt_out(event.text), "dim"), soft_wrap=True)
        elif isinstance(event, Step):
            self._advance(event)
        elif self.render:
            self.live.update(Group(self.render(event.results), self.bars), refresh=True)

    def _advance(self, step: Step) -> None:
        if step.task not in self.tasks:
            self.tasks[step.task] = self.bars.add_task(text(step.task).plain, completed=step.done)
        self.bars.update(self.tasks[step.task], completed=step.done, total=step.total)
        if step.done >= step.total:
            self.bars.remove_task(self.tasks.pop(step.task))


class _Lines:
    def __init__(self, stderr: Console, line: Callable[[Any], str] | None) -> None:
        self.stderr = stderr
        self.line = line
        self.last_printed = time.monotonic()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            self._print(spelt_out(event.text))
        elif isinstance(event, Step):
            if time.monotonic() - self.last_printed >= _SECONDS_BETWEEN_LINES:
                self._print(f"{event.task}: {event.done} of {event.total}")
        elif self.line:
            self._print(self.line(event.results))

    def _print(self, words: str) -> None:
        self.stderr.print(text(words), soft_wrap=True)
        self.last_printed = time.monotonic()
