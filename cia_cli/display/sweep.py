"""The table of a sweep."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from cia_cli.display.console import table, text, warnings
from cia_cli.reports import wording
from cia_cli.reports.figures import decimal
from cia_cli.schema.documents.sweep import Cell, SweepDocument, is_about_the_participant

_COLUMNS = ("Setting", "Test", "Attack", "TPR at FPR 1%", "Source")
_PARTICIPANTS_COLUMNS = ("Setting", "Test", "Property AUC", "Text AUC", "Precision", "Recall")
_ROWS_ON_SCREEN = 15


def live_cells(document: SweepDocument) -> RenderableType:
    return table(_columns(document.cells), _rows(document.cells)[-_ROWS_ON_SCREEN:])


def latest_cell(document: SweepDocument) -> str:
    label, test, first, second, *_ = _rows(document.cells)[-1]
    done = f"Run {len(document.cells)}/{document.cells_planned} ({label}): test {test}"
    if is_about_the_participant(document.cells):
        return f"{done}, property AUC {first}, text AUC {second}"
    return f"{done}, {first} TPR {second}"


def sweep_summary(document: SweepDocument) -> RenderableType:
    return Group(
        table(_columns(document.cells), _rows(document.cells)),
        text(f"\n{wording.swept(document.cells)} Brackets hold 95% intervals.", "dim"),
        *warnings(_warnings(document.cells)),
        text(f"Table: {document.csv}\nPlot: {document.plot}", "bold"),
    )


def _rows(cells: Sequence[Cell]) -> list[list[str]]:
    several = len({cell.seed for cell in cells}) > 1
    figures = _participants_figures if is_about_the_participant(cells) else _figures
    return [[c.label + (f", seed {c.seed}" if several else ""), *figures(c)] for c in cells]


def _columns(cells: Sequence[Cell]) -> Sequence[str]:
    return _PARTICIPANTS_COLUMNS if is_about_the_participant(cells) else _COLUMNS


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
