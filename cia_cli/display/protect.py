"""A search in the terminal: its trials as they come, and then its choice."""

import json
import shlex
from collections.abc import Iterator

from rich.console import Group, RenderableType

from cia_cli.display.console import line, table, text, warnings, whole
from cia_cli.reports import protection
from cia_cli.reports.figures import metric
from cia_cli.schema.documents.protect import Measured, ProtectDocument, SearchTrial

_ROWS_ON_SCREEN = 15


def live_trials(document: ProtectDocument) -> RenderableType:
    columns = ["", "Defence", "Batch", "Epochs", "Rate", document.metric, _first(document), ""]
    return table(
        columns, [_row(document, each) for each in document.every_trial][-_ROWS_ON_SCREEN:], 2
    )


def latest_trial(document: ProtectDocument) -> str:
    trial = document.every_trial[-1]
    *_, quality, leak, state = _row(document, trial)
    name = f"Trial {trial.number}/{document.trials_planned}" if trial.number else "As it is"
    figures = [f"{document.metric} {quality}"] * bool(quality)
    figures += [f"{_first(document)} {leak}"] * bool(leak)
    return f"{name} ({_defence(trial)}): {', '.join([*figures, state])}"


def protect_summary(document: ProtectDocument) -> RenderableType:
    chosen, shown = document.chosen, document.chosen or document.nearest
    return Group(
        *([_beside_undefended(document, shown), *_settings(shown)] if shown else []),
        *warnings(document.warnings),
        text(""),
        line(protection.outcome(document), "bold green" if chosen else "bold red"),
        line(protection.basis(chosen) if chosen else protection.advice(document)),
        *_files(document),
    )


def _first(document: ProtectDocument) -> str:
    return protection.on_leak(document)[0]


def _defence(measured: Measured) -> str:
    """With its strength, which is the first of its settings."""
    for key, value in list(measured.settings.items())[:1]:
        return f"{measured.defence}, {key.rpartition('.')[2]} {value:g}"
    return measured.defence or "no defence"


def _row(document: ProtectDocument, trial: SearchTrial) -> list[str]:
    keys = ("training.batch_size", "training.local_epochs", "training.learning_rate")
    recipe = (f"{trial.settings[key]:g}" if key in trial.settings else "" for key in keys)
    quality = protection.quality(document, trial, False) if trial.metrics else ""
    name = _first(document)
    leak = protection.leak(name, trial.leakage[name]).partition(" ")[0] if trial.leakage else ""
    return [str(trial.number), _defence(trial), *recipe, quality, leak, trial.state]


def _beside_undefended(document: ProtectDocument, shown: Measured) -> RenderableType:
    both = [*filter(None, [document.undefended]), shown]
    names = dict.fromkeys([document.metric, *shown.metrics])
    rows = [[name, *(metric(name, each.metrics.get(name)) for each in both)] for name in names]
    for name in protection.on_leak(document):
        rows.append([name, *(protection.leak(name, each.leakage.get(name)) for each in both)])
    heading = "Chosen, on other records" if document.chosen else "Nearest"
    return table(["", *["Undefended"] * (len(both) - 1), heading], rows)


def _settings(shown: Measured) -> Iterator[RenderableType]:
    if words := [f"{key}={json.dumps(value)}" for key, value in shown.settings.items()]:
        yield line(f"Settings: {', '.join(words)}")


def _files(document: ProtectDocument) -> Iterator[RenderableType]:
    if document.profile:
        yield text("To train it again:")
        yield whole(f"  cia audit --profile {shlex.quote(document.profile)}", "bold")
    if document.chosen and document.own_stack:
        stacks = " and ".join(each.stack for each in document.chosen.handovers)
        yield whole(f"For {stacks}: {document.own_stack}")
    yield whole(f"Plot: {document.plot}")
    if document.report:
        yield whole(f"Report: {document.report}", "bold")
