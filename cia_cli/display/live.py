"""Shows progress events on stderr: live on a terminal, as plain lines in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from cia_cli.base.progress import Event, Listener, Note, Partial, Step
from cia_cli.display.console import console, line, text

_SECONDS_BETWEEN_LINES = 10

Render = Callable[[Any], RenderableType]
Describe = Callable[[Any], str]


@contextmanager
def watch(render: Render | None = None, describe: Describe | None = None) -> Iterator[Listener]:
    """A listener. Partial results go through `render` on a terminal and `describe` in a pipe."""
    stderr = console(stderr=True)
    # What a user's code prints must not get into the JSON.
    with redirect_stdout(sys.stderr):
        if stderr.is_interactive:
            with Live(console=stderr, transient=True, redirect_stdout=False) as live:
                yield _on_screen(live, render)
        else:
            yield _in_lines(stderr, describe)


def _on_screen(live: Live, render: Render | None) -> Listener:
    name, tasks = TextColumn("{task.description}", markup=False), dict[str, Any]()
    columns = name, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bars = Progress(*columns, speed_estimate_period=600)
    live.update(bars)

    def show(event: Event) -> None:
        if isinstance(event, Note):
            live.console.print(line(event.text, "dim"), soft_wrap=True)
        elif isinstance(event, Step):
            if event.task not in tasks:
                tasks[event.task] = bars.add_task(text(event.task).plain, completed=event.done)
            bars.update(tasks[event.task], completed=event.done, total=event.total)
            if event.done >= event.total:
                bars.remove_task(tasks.pop(event.task))
        elif render:
            live.update(Group(render(event.results), bars), refresh=True)

    return show


def _in_lines(stderr: Console, describe: Describe | None) -> Listener:
    last_printed = time.monotonic()

    def show(event: Event) -> None:
        nonlocal last_printed
        if isinstance(event, Note):
            words = line(event.text)
        elif isinstance(event, Step) and time.monotonic() - last_printed >= _SECONDS_BETWEEN_LINES:
            words = text(f"{event.task}: {event.done} of {event.total}")
        elif isinstance(event, Partial) and describe:
            words = text(describe(event.results))
        else:
            return
        stderr.print(words, soft_wrap=True)
        last_printed = time.monotonic()

    return show
