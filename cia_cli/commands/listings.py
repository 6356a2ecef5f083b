"""`cia runs`, `cia plugins` and `cia profiles`. None of them imports torch."""

from typing import Annotated

import typer

from cia_cli.commands.invocation import PLUGIN, Invocation, takes

app = typer.Typer()
_NAME = typer.Argument(help="Print this profile's TOML.")


@app.command()
@takes(settings=False)
def runs(invoke: Invocation) -> None:
    """List the runs under ./runs or CIA_RUNS, newest first."""
    from cia_cli.display.listings import runs_table
    from cia_cli.runs.catalogue import list_runs

    invoke.emit(list_runs(), runs_table)


@app.command()
@takes(PLUGIN, settings=False)
def plugins(invoke: Invocation) -> None:
    """List the installed attacks and defences, and their options."""
    from cia_cli.display.listings import plugins_table
    from cia_cli.workflows.listings import list_plugins

    invoke.emit(list_plugins(), plugins_table)


@app.command()
@takes(settings=False)
def profiles(invoke: Invocation, name: Annotated[str | None, _NAME] = None) -> None:
    """List the shipped profiles, or print one."""
    from cia_cli.display.listings import profiles_table
    from cia_cli.workflows.listings import list_profiles

    document = list_profiles(name)
    if name is None or invoke.as_json:
        invoke.emit(document, profiles_table)
    else:
        print(document.profiles[0].toml, end="")
