"""What all commands share: options, the printing of results, and errors as messages."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer.core import TyperGroup

from cia_cli.base.errors import CiaError, is_full_disk
from cia_cli.display.console import show, show_error, show_warnings

if TYPE_CHECKING:
    from cia_cli.schema.documents.base import Document

DocumentT = TypeVar("DocumentT", bound="Document")

_FREE_SPACE = "Free some space and run the command again; training goes on with --resume."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting or a plugin's option."),
]


def load_plugins(paths: list[str] | None) -> list[str] | None:
    if paths:
        from cia_cli.schema.registry import load_plugin

        with redirect_stdout(sys.stderr):
            show_warnings([load_plugin(path) for path in paths][-1])
    return paths


Plugin = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py", callback=load_plugins, help="Load a plugin. Repeatable."),
]


def emit(document: DocumentT, as_json: bool, render: Callable[[DocumentT], Any]) -> None:
    if as_json:
        print(json.dumps(document.model_dump(mode="json"), indent=2))
    else:
        show(render(document))


class MessagesNotTracebacks(TyperGroup):
    """Turns the errors that a user can act on into a message and an exit code."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except CiaError as error:
            show_error(error.cause, error.remedy)
            raise typer.Exit(error.exit_code) from error
        except KeyboardInterrupt as error:
            show_error("Interrupted.", "Finished work is kept. Training goes on with --resume.")
            raise typer.Exit(130) from error
        except MemoryError as error:
            show_error("Out of memory.", "Finished work is kept. Use fewer records or columns.")
            raise typer.Exit(CiaError.exit_code) from error
        except OSError as error:
            if is_full_disk(error):
                cause = "The disk is full."
                remedy = _FREE_SPACE
            elif error.filename:
                cause = f"Cannot use {error.filename}: {error.strerror}."
                remedy = "Check the path and its permissions."
            else:
                raise
            show_error(cause, remedy)
            raise typer.Exit(2) from error
