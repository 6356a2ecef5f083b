"""`cia runs`, `cia plugins` and `cia profiles`. None of them imports torch."""

from typing import Annotated

import typer

from cia_cli.commands.shared import Json, Plugin, emit

app = typer.Typer()


@app.command()
def runs(as_json: Json = False) -> None:
    """List the runs under ./runs or CIA_RUNS, newest first."""
    from cia_cli.display.listings import runs_table
    from cia_cli.runs.catalogue import list_runs

    emit(list_runs(), as_json, runs_table)


@app.command()
def plugins(plugin: Plugin = None, as_json: Json = False) -> None:
    """List the installed attacks and defences, and their options."""
    from cia_cli.display.listings import plugins_table
    from cia_cli.workflows.listings import list_plugins

    emit(list_plugins(), as_json, plugins_table)


@app.command()
def profiles(
    name: Annotated[str | None, typer.Argument(help="Print this profile's TOML.")] = None,
    as_json: Json = False,
) -> None:
    """List the shipped profiles, or print one."""
    from cia_cli.display.listings import profiles_table
    from cia_cli.workflows.listings import list_profiles

    document = list_profiles(name)
    if name is None or as_json:
        emit(document, as_json, profiles_table)
    else:
        print(document.profiles[0].toml, end="")
