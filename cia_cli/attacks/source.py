"""`cia attack sia`: given that a record is a member, which client holds it?"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cia_cli.arrays import Floats, Ints
from cia_cli.attacks.framing import framing
from cia_cli.attacks.score_file import ScoreFile
from cia_cli.attacks.target import Target
from cia_cli.documents.attacks import RoundAccuracy, SourceDocument, SourceFigures
from cia_cli.errors import InputError
from cia_cli.evaluation.source import source_accuracy, source_figures
from cia_cli.hookspecs import SourceAttack
from cia_cli.progress import Listener, Partial, silent, track
from cia_cli.references import trusting
from cia_cli.registry import installed
from cia_cli.runs.views import fully_stored_rounds


def attack_sia(
    method: str = "loss",
    *,
    run: str | Path | None = None,
    round: int | None = None,
    curve: bool = True,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> SourceDocument:
    """Runs a source attack on a run's members. The arguments are the command's options."""
    spec = installed().find(SourceAttack, method)
    score_file = ScoreFile.at(scores)
    with trusting(trust):
        target = Target.open(run, data, settings, progress).facing(spec.view)
        rows = target.rows("evaluate", member=True)
        round = chosen_round(target, round)
        by_client = target.scores(spec, rows, round)
        figures = judge_sources(target, spec, by_client, rows, round)
        if score_file:
            flagged = np.ones(len(rows), dtype=bool)
            score_file.write(target, rows, by_client.max(axis=1), flagged, by_client.argmax(axis=1))
        frame = framing(target, [spec], rows)
        numbers = fully_stored_rounds(target.rounds) if curve else []
        for number in track(numbers, "Accuracy by round", len(numbers), progress):
            progress(Partial(SourceDocument(**frame, sia=figures)))
            guess = target.scores(spec, rows, number).argmax(axis=1)
            point = RoundAccuracy(
                round=number, accuracy=source_accuracy(guess, target.truth.owner[rows])
            )
            figures = figures.model_copy(update={"by_round": [*figures.by_round, point]})
        return SourceDocument(**frame, sia=figures)


def chosen_round(target: Target, wanted: int | None) -> int:
    """The round asked for, or the last. It is never picked by how well the attack does."""
    stored = fully_stored_rounds(target.rounds)
    if wanted is not None and wanted not in stored:
        unbroken = len(stored) > 1 and stored[-1] - stored[0] + 1 == len(stored)
        listing = f"{stored[0]} to {stored[-1]}" if unbroken else ", ".join(map(str, stored))
        raise InputError(
            f"The run does not hold the clients' models as of round {wanted}.",
            f"Choose from: {listing}. storage.keep_updates decides which are stored.",
        )
    return wanted or target.run.last_round


def judge_sources(
    target: Target, spec: SourceAttack, by_client: Floats, rows: Ints, round: int
) -> SourceFigures:
    """The figures of records x clients scores, on the members among their `rows`."""
    labels = target.dataset.records.labels.numpy()
    return source_figures(spec.name, round, by_client.argmax(axis=1), rows, labels, target.truth)
