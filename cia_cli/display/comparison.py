"""The tables of `cia compare` and `cia sweep`, and what `cia canaries` says."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Group, RenderableType

from cia_cli.display.console import table, text, warnings
from cia_cli.reports import wording
from cia_cli.reports.figures import decimal, metric, percent
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.comparison import (
    CanariesDocument,
    Cell,
    ComparedRun,
    ComparisonDocument,
    SweepDocument,
    is_about_the_participant,
)

_COLUMNS = ("Setting", "Test", "Attack", "TPR at FPR 1%", "Source")
_PARTICIPANTS_COLUMNS = ("Setting", "Test", "Property AUC", "Text AUC", "Precision", "Recall")
_ROWS_ON_SCREEN = 15


def comparison_tables(document: ComparisonDocument) -> RenderableType:
    runs = document.runs
    names = [Path(each.run).name for each in runs]
    names = names if len(set(names)) == len(names) else [each.run for each in runs]
    worst = [each.worst_site for each in runs]
    figures: dict[str, list[str]] = {
        "Severity": [each.severity for each in runs],
        **_qualities(runs),
        "Widest view": [each.adversary for each in runs],
        "Attack": [each.attack or "not tested" for each in runs],
        "AUC": [decimal(each.auc) for each in runs],
        "TPR at FPR 1%": [percent(each.tpr) for each in runs],
        "Most exposed site": [
            f"{site.title}: {site.tpr.value:.0%}" if site else "" for site in worst
        ],
    }
    values = {key: [each.differences[key] for each in runs] for key in runs[0].differences}
    differences = [[k, *("" if v is None else str(v) for v in row)] for k, row in values.items()]
    alike = text("Their settings differ in nothing but perhaps the seed.")
    return Group(
        table(["", *names], ([heading, *row] for heading, row in figures.items())),
        text(""),
        table(["What differs", *names], differences) if differences else alike,
        *warnings(document.warnings),
        text(f"Plot: {document.plot}", "bold"),
    )


def _qualities(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """The rows on quality, by their headings. An audit from before the metrics has only one."""
    rows = {}
    if not all(each.metrics for each in runs):
        quality = " or ".join(dict.fromkeys(each.quality for each in runs))
        rows[f"Test {quality}"] = [percent(each.test_accuracy) for each in runs]
    for name in dict.fromkeys(name for each in runs for name in each.metrics):
        rows[name] = [metric(name, r.metrics[name]) if name in r.metrics else "" for r in runs]
        if any(worst := [each.worst_site_metrics.get(name) for each in runs]):
            shown = (f"{each.site}: {metric(name, each, False)}" if each else "" for each in worst)
            rows["  worst site's " + name] = list(shown)
    return rows


def canaries_summary(document: CanariesDocument) -> RenderableType:
    return text(
        f"Add the {document.planted_count:,} records of {document.planted} to the training data. "
        f"The {document.withheld_count:,} beside them must never train.\n"
        f"Then: cia audit RUN --canaries {shlex.quote(document.folder)}"
        + (f" --secret {shlex.quote(document.secret)}" if document.secret else "")
    )


def live_cells(document: SweepDocument) -> RenderableType:
    return _table(document.cells, first=-_ROWS_ON_SCREEN)


def latest_cell(document: SweepDocument) -> str:
    label, test, first, second, *_ = _rows(document.cells)[-1]
    done = f"Run {len(document.cells)}/{document.cells_planned} ({label}): test {test}"
    if is_about_the_participant(document.cells):
        return f"{done}, property AUC {first}, text AUC {second}"
    return f"{done}, {first} TPR {second}"


def sweep_summary(document: SweepDocument) -> RenderableType:
    return Group(
        _table(document.cells),
        *_metrics_tables(document.cells),
        text(f"\n{wording.swept(document.cells)} Brackets hold 95% intervals.", "dim"),
        *warnings(_warnings(document.cells)),
        text(f"Table: {document.csv}\nPlot: {document.plot}", "bold"),
    )


def _rows(cells: Sequence[Cell]) -> list[list[str]]:
    several = len({cell.seed for cell in cells}) > 1
    figures = _participants_figures if is_about_the_participant(cells) else _figures
    return [[c.label + (f", seed {c.seed}" if several else ""), *figures(c)] for c in cells]


def _table(cells: Sequence[Cell], first: int = 0) -> RenderableType:
    columns = _PARTICIPANTS_COLUMNS if is_about_the_participant(cells) else _COLUMNS
    return table(columns, _rows(cells)[first:])


def _metrics_tables(cells: Sequence[Cell]) -> Iterator[RenderableType]:
    """The values alone. Their intervals are in the CSV file."""
    labelled = zip((row[0] for row in _rows(cells)), cells, strict=True)
    audited = [(label, cell.findings) for label, cell in labelled if cell.findings]
    tables: dict[str, list[tuple[str, Mapping[str, Figure | None]]]] = {
        "Quality": [(label, each.metrics) for label, each in audited],
        "At the worst site": [(label, each.worst_site_metrics) for label, each in audited],
    }
    for title, runs in tables.items():
        if names := list(dict.fromkeys(name for _, own in runs for name in own)):
            rows = ([label, *(metric(n, own.get(n), False) for n in names)] for label, own in runs)
            yield from (text(""), table([title, *names], rows))


def _participants_figures(cell: Cell) -> list[str]:
    if (findings := cell.findings) is None:
        return ["diverged", "not tested", "not tested", "", ""]
    auc = decimal(findings.properties[0].property.auc) if findings.properties else "not tested"
    of_texts = ["not tested", "", ""]
    for texts in (each.embedding for each in findings.embeddings[:1]):
        shares = (f"{each.value:.1%}" if each else "" for each in (texts.precision, texts.recall))
        of_texts = [f"{texts.auc.value:.3f}", *shares]
    return [f"{findings.test_accuracy.value:.0%}", auc, *of_texts]


def _figures(cell: Cell) -> list[str]:
    if cell.findings is None:
        return ["diverged", "", "not tested", "not tested"]
    trial, source = cell.findings.server.strongest, cell.findings.server.source
    return [
        f"{cell.findings.test_accuracy.value:.0%}",
        trial.method if trial else "",
        wording.at_rate(trial.rates[0], trial.rates[0].tpr) if trial else "not tested",
        source if isinstance(source, str) else wording.rate(source.accuracy.value),
    ]


def _warnings(cells: Sequence[Cell]) -> Iterator[str]:
    affected: dict[str, dict[str, None]] = {}
    for cell in cells:
        if cell.findings:
            failures = wording.skips([each for each in cell.findings.skipped if each.failed])
            for warning in (*failures, *cell.findings.warnings):
                affected.setdefault(warning, {})[cell.label] = None
    for warning, labels in affected.items():
        yield f"{warning} ({'; '.join(labels)})"
