"""The tables of runs, plugins and profiles."""

import json
from pathlib import Path

from rich.console import Group, RenderableType

from cia_cli.display.console import table, text
from cia_cli.schema.documents.listings import (
    PluginEntry,
    PluginsDocument,
    ProfilesDocument,
    RunEntry,
    RunsDocument,
)


def runs_table(document: RunsDocument) -> RenderableType:
    if not document.runs:
        return text("There are no runs yet. `cia fl train` makes one.")
    columns = ["Run", "Data", "State", "Clients", "Rounds", "Test"]
    problems = (text(entry.problem, "yellow") for entry in document.runs if entry.problem)
    return Group(table(columns, map(_run_cells, document.runs), left=3), *problems)


def plugins_table(document: PluginsDocument) -> RenderableType:
    rows = ([each.kind, each.name, each.view, _about(each)] for each in document.plugins)
    return Group(
        table(["Kind", "Name", "View", "What it does"], rows, left=4),
        text("\nSet an option with --set KIND.NAME.OPTION=VALUE.", "dim"),
        *(text(problem, "yellow") for problem in document.problems),
    )


def profiles_table(document: ProfilesDocument) -> RenderableType:
    rows = ([each.name, each.description] for each in document.profiles)
    return Group(
        table(["Profile", "Description"], rows, left=2),
        text("\n`cia profiles NAME` prints one, to read or to copy.", "dim"),
    )


def _run_cells(entry: RunEntry) -> list[str]:
    name = Path(entry.run).name
    if entry.data is None:
        return [name, "", entry.state, "", "", ""]
    rounds = f"{entry.rounds}/{entry.rounds_planned or '?'}"
    test = f"{entry.test_accuracy.value:.1%}" if entry.test_accuracy else ""
    return [name, Path(entry.data).name, entry.state, str(entry.clients or ""), rounds, test]


def _about(plugin: PluginEntry) -> str:
    options = ", ".join(f"{name}={json.dumps(value)}" for name, value in plugin.options.items())
    parts = plugin.summary, plugin.paper and f"({plugin.paper})", options and f"Options: {options}"
    return " ".join(filter(None, parts))
