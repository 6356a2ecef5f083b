"""The table of a sweep."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from cia_cli.display import wording
from cia_cli.display.console import table, text, warnings
from cia_cli.documents.sweep import Cell, SweepDocument

_COLUMNS = ("Setting", "Test", "Attack", "TPR at FPR 1%", "Source")
_ROWS_ON_SCREEN = 15


def live_cells(document: SweepDocument) -> RenderableType:
    return table(_COLUMNS, _rows(document.cells)[-_ROWS_ON_SCREEN:])


def latest_cell(document: SweepDocument) -> str:
    label, test, attack, tpr, _ = _rows(document.cells)[-1]
    done = f"{len(document.cells)}/{document.cells_planned}"
    return f"Run {done} ({label}): test {test}, {attack} TPR {tpr}"


def sweep_summary(document: SweepDocument) -> RenderableType:
    return Group(
        table(_COLUMNS, _rows(document.cells)),
        text(f"\n{wording.swept(document.cells)} Brackets hold 95% intervals.", "dim"),
        *warnings(_warnings(document.cells)),
        text(f"Table: {document.csv}\nPlot: {document.plot}", "bold"),
    )


def _rows(cells: Sequence[Cell]) -> list[list[str]]:
    several = len({cell.seed for cell in cells}) > 1
    return [[c.label + (f", seed {c.seed}" if several else ""), *_figures(c)] for c in cells]


def _figures(cell: Cell) -> list[str]:
    if cell.findings is None:
        return ["diverged", "", "not tested", "not tested"]
    server = cell.findings.server
    at = server.strongest.rates[0] if server.strongest else None
    return [
        f"{cell.findings.test_accuracy.value:.0%}",
        server.strongest.method if server.strongest else "",
        wording.at_rate(at, at.tpr) if at else "not tested",
        server.source
        if isinstance(server.source, str)
        else wording.rate(server.source.accuracy.value),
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
