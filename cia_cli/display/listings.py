"""The tables of runs, plugins and profiles."""

import json
from pathlib import Path

from rich.console import Group, RenderableType

from cia_cli.display.console import table, text
from cia_cli.schema.documents.listings import PluginsDocument, ProfilesDocument, RunsDocument


def runs_table(document: RunsDocument) -> RenderableType:
    if not document.runs:
        return text("There are no runs yet. `cia fl train` makes one.")
    rows = []
    for each in document.runs:
        figures = ["", "", ""]
        if each.data is not None:
            rounds = f"{each.rounds}/{each.rounds_planned or '?'}"
            test = f"{each.test_accuracy.value:.1%}" if each.test_accuracy else ""
            figures = [str(each.clients or ""), rounds, test]
        rows.append([Path(each.run).name, Path(each.data or "").name, each.state, *figures])
    columns = ["Run", "Data", "State", "Clients", "Rounds", "Test"]
    problems = (text(each.problem, "yellow") for each in document.runs if each.problem)
    return Group(table(columns, rows, left=3), *problems)


def plugins_table(document: PluginsDocument) -> RenderableType:
    rows = []
    for each in document.plugins:
        options = ", ".join(f"{name}={json.dumps(value)}" for name, value in each.options.items())
        about = each.summary, each.paper and f"({each.paper})", options and f"Options: {options}"
        rows.append([each.kind, each.name, each.view, " ".join(filter(None, about))])
    return Group(
        table(["Kind", "Name", "View", "What it does"], rows, left=4),
        text("\nSet an option with --set KIND.NAME.OPTION=VALUE.", "dim"),
        *(text(problem, "yellow") for problem in document.problems),
    )


def profiles_table(document: ProfilesDocument) -> RenderableType:
    rows = ([each.name, each.description] for each in document.profiles)
    advice = text("\n`cia profiles NAME` prints one, to read or to copy.", "dim")
    return Group(table(["Profile", "Description"], rows, left=2), advice)
