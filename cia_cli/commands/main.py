"""The `cia` command, which shows errors as messages."""

import io
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cia_cli.base.errors import CiaError, is_full_disk
from cia_cli.base.references import trust
from cia_cli.base.version import __version__
from cia_cli.commands import attack, audit, listings, protect, t2i
from cia_cli.commands.invocation import load_plugins
from cia_cli.display.console import show_error

_FREE_SPACE = "Free some space and run the command again; training goes on with --resume."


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
                show_error("The disk is full.", _FREE_SPACE)
            elif error.filename:
                cause = f"Cannot use {error.filename}: {error.strerror}."
                show_error(cause, "Check the path and its permissions.")
            else:
                raise
            raise typer.Exit(2) from error


app = typer.Typer(
    name="cia",
    cls=MessagesNotTracebacks,
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could show private records.
    pretty_exceptions_enable=False,
)
app.add_typer(audit.app)
app.add_typer(protect.app)
app.add_typer(audit.fl, name="fl")
app.add_typer(attack.app, name="attack")
app.add_typer(t2i.app, name="t2i")
app.add_typer(listings.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cia {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")
_PLUGIN = typer.Option(metavar="FILE.py", help="Load a plugin for any command.")


@app.callback()
def _options(
    version: Annotated[bool, _VERSION] = False, plugin: Annotated[list[str] | None, _PLUGIN] = None
) -> None:
    """Audit what trained models give away about their training data."""
    # One process may run several commands, and each must name its own code.
    trust.named.clear()
    trust.plugins = ()
    load_plugins(plugin)


def main() -> None:
    # A name that the terminal's encoding lacks must not cost the user the results.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get("WORLD_SIZE", "1") == "1" or "MASTER_ADDR" not in os.environ:
        app(prog_name="cia")
        return
    from cia_cli.base.parallel.team import launched

    with launched() as first:
        if first:
            app(prog_name="cia")
