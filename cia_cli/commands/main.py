"""The `cia` command."""

import io
import os
import sys
from typing import Annotated

import typer

from cia_cli.base.references import trust
from cia_cli.base.version import __version__
from cia_cli.commands import attack, audit, fl, listings, t2i
from cia_cli.commands.shared import MessagesNotTracebacks, load_plugins

app = typer.Typer(
    name="cia",
    cls=MessagesNotTracebacks,
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could show private records.
    pretty_exceptions_enable=False,
)
app.add_typer(audit.app)
app.add_typer(fl.app, name="fl")
app.add_typer(attack.app, name="attack")
app.add_typer(t2i.app, name="t2i")
app.add_typer(listings.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cia {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    plugin: Annotated[
        list[str] | None, typer.Option(metavar="FILE.py", help="Load a plugin for any command.")
    ] = None,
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
