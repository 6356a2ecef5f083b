"""The table of rounds."""

import shlex
from datetime import timedelta

from rich.console import Group, RenderableType

from cia_cli.display.console import table, text, warnings
from cia_cli.reports import privacy
from cia_cli.reports.figures import percent
from cia_cli.schema.documents.training import RoundResult, TrainingDocument, TrainingProgress

_ROWS_ON_SCREEN = 15


def live_rounds(progress: TrainingProgress) -> RenderableType:
    rows = (
        [*_cells(result, progress.rounds_planned), _time_left(progress, result)]
        for result in progress.rounds[-_ROWS_ON_SCREEN:]
    )
    return table([*_columns(progress.quality), "Time left"], rows, left=0)


def latest_round(progress: TrainingProgress) -> str:
    result = progress.rounds[-1]
    number, loss, train, test = _cells(result, progress.rounds_planned)
    left = _time_left(progress, result)
    return f"Round {number}: loss {loss}, train {train}, test {test}, {left} left"


def training_summary(document: TrainingDocument) -> RenderableType:
    total, counts = document.rounds[-1].round, document.counts
    stride = -(-len(document.rounds) // 10)
    shown = document.rounds[::-stride][::-1]
    return Group(
        table(_columns(document.quality), (_cells(result, total) for result in shown), left=0),
        text(
            f"\n{counts.clients:,} clients trained on {counts.members:,} records; "
            f"{counts.test_records:,} tested. Brackets hold 95% intervals.",
            "dim",
        ),
        *(text(f"Defence: {privacy.defence(use)}") for use in document.defences),
        *warnings(document.warnings),
        text(f"Run: {document.run}", "bold"),
        text(f"Next: cia audit {shlex.quote(document.run)}"),
        text(f"Or one attack: cia attack chain --mia grad --run {shlex.quote(document.run)}"),
    )


def _columns(quality: str) -> list[str]:
    return ["Round", "Loss", f"Train {quality}", f"Test {quality}"]


def _cells(result: RoundResult, total: int) -> list[str]:
    accuracies = map(percent, (result.train_accuracy, result.test_accuracy))
    return [f"{result.round}/{total}", f"{result.loss:.4f}", *accuracies]


def _time_left(progress: TrainingProgress, result: RoundResult) -> str:
    seconds = progress.seconds_left.get(result.round)
    return "" if seconds is None else str(timedelta(seconds=round(seconds)))
