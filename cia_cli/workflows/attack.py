"""`cia attack mia`: was a record among those that trained the model?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cia_cli.base.errors import InputError
from cia_cli.base.progress import Listener, Partial, silent, track
from cia_cli.base.references import trusting
from cia_cli.core.truth import NOBODY
from cia_cli.evaluation.case import Target
from cia_cli.evaluation.framing import framing
from cia_cli.evaluation.kinds.chain import Link
from cia_cli.evaluation.kinds.membership import (
    MembershipStage,
)
from cia_cli.evaluation.kinds.source import judge_sources, source_accuracy
from cia_cli.schema.documents.attacks import (
    ChainDocument,
    ChainUnderWay,
    MembershipDocument,
    RoundAccuracy,
    SourceDocument,
)
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import ChainAttack, SourceAttack
from cia_cli.threat.views import fully_stored_rounds
from cia_cli.workflows.score_file import ScoreFile


def attack_mia(
    method: str,
    *,
    run: str | Path | None = None,
    fpr: float | Sequence[float] = (),
    prior: float | None = None,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> MembershipDocument:
    """Runs a membership attack on a run. The arguments are the command's options."""
    stage = MembershipStage.named(method, fpr, prior)
    score_file = ScoreFile.at(scores)
    with trusting(trust):
        target = Target.open(run, data, settings, progress).facing(*stage.views)
        verdicts = stage.verdicts(target)
        if score_file:
            score_file.write(
                target, target.rows("evaluate"), verdicts[0].scores, verdicts[0].flagged
            )
        return stage.document(target, verdicts)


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


def attack_chain(
    mia: str,
    sia: str = "loss",
    *,
    method: str = "sequential",
    run: str | Path | None = None,
    fpr: float | Sequence[float] = (),
    prior: float | None = None,
    round: int | None = None,
    scores: str | Path | None = None,
    data: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> ChainDocument:
    """Chains a membership attack and a source attack. The arguments are the command's options."""
    stage = MembershipStage.named(mia, fpr, prior)
    source, chain = installed().find(SourceAttack, sia), installed().find(ChainAttack, method)
    score_file = ScoreFile.at(scores)
    with trusting(trust):
        target = Target.open(run, data, settings, progress).facing(*stage.views, source.view)
        round = chosen_round(target, round)
        rows = target.rows("evaluate")

        verdicts = stage.verdicts(target)
        membership = stage.document(target, verdicts)
        progress(Partial(ChainUnderWay(membership=membership, source=source.name)))
        # Every record is scored, since source accuracy also counts the members that were missed.
        by_client = target.scores(source, rows, round)
        link = Link(target, chain, source, by_client, round)
        if score_file:
            named = link.attribute(verdicts[0].scores, verdicts[0].flagged)
            guess = np.where(named == NOBODY, by_client.argmax(axis=1), named)
            score_file.write(target, rows, verdicts[0].scores, named != NOBODY, guess)
        return link.document(stage, verdicts)
