"""Prints results and errors. Strings become `Text`, so a user's words are never read as markup."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from cia_cli.base.names import spelt_out

_UNWRAPPED = 10_000


def console(stderr: bool = False) -> Console:
    """A console that wraps to the terminal, and leaves lines whole in a pipe."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNWRAPPED
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def text(words: str, style: str = "") -> Text:
    """`words` with control characters spelt out, so that a name cannot drive the terminal."""
    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in words)
    return Text("".join(shown), style=style)


def line(words: str, style: str = "") -> Text:
    """For words that may hold a name, in which a line break is spelt out too."""
    return text(spelt_out(words), style)


def whole(words: str, style: str = "") -> Text:
    """A command or a path. The terminal wraps it, so that it can be copied in one piece."""
    shown = line(words, style)
    shown.no_wrap, shown.overflow = True, "ignore"
    return shown


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """A table whose first `left` columns are aligned left and the others right."""
    result = Table(box=box.SIMPLE_HEAD if sys.stdout.isatty() else None, show_edge=False)
    result.pad_edge, result.collapse_padding = False, sys.stdout.isatty()
    for place, column in enumerate(columns):
        side: JustifyMethod = "left" if place < left else "right"
        result.add_column(line(column), justify=side, overflow="fold")
    for row in rows:
        result.add_row(*map(line, row))
    return result


def warnings(messages: Iterable[str]) -> list[Text]:
    return [line(f"Warning: {message}", "yellow") for message in messages]


def show(renderable: RenderableType) -> None:
    console().print(renderable, crop=False)


def tell(*messages: Text) -> None:
    """Prints on stderr, and leaves each line whole so that it can be copied."""
    for message in messages:
        console(stderr=True).print(message, soft_wrap=True)


def show_error(cause: str, remedy: str) -> None:
    tell(Text.assemble(text("Error: ", "bold red"), line(cause), "\n", line(remedy)))
