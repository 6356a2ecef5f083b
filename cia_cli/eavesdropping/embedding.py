"""`cia attack embedding`: which texts were in the others' batches?"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cia_cli.attacks.framing import framing
from cia_cli.attacks.membership import MembershipStage, checked_rates
from cia_cli.attacks.score_file import ScoreFile
from cia_cli.attacks.target import Target
from cia_cli.documents.base import Figure
from cia_cli.documents.eavesdropping import (
    EmbeddingCheckpoint,
    EmbeddingDocument,
    EmbeddingFigures,
    EmbeddingUnderWay,
)
from cia_cli.eavesdropping.eavesdropper import Heard
from cia_cli.eavesdropping.seat import Seat
from cia_cli.eavesdropping.staging import staged
from cia_cli.evaluation.intervals import share
from cia_cli.evaluation.membership import Verdicts, membership_figures
from cia_cli.hookspecs import EmbeddingAttack
from cia_cli.progress import Listener, Partial, silent
from cia_cli.references import trusting
from cia_cli.registry import installed
from cia_cli.runs.manifest import Metrics


def attack_embedding(
    method: str = "embedding-words",
    *,
    run: str | Path | None = None,
    profile: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    prior: float | None = None,
    scores: str | Path | None = None,
    trust: bool = False,
    progress: Listener = silent,
) -> EmbeddingDocument:
    """Attacks `run`, or one that it trains as `train` does, by default on generated text."""
    spec, score_file = installed().find(EmbeddingAttack, method), ScoreFile.at(scores)
    checked_rates((), prior)

    def report(seat: Seat, heard: Heard, metrics: dict[int, Metrics]) -> None:
        progress(Partial(EmbeddingUnderWay(by_round=_by_round(seat, spec, heard))))

    with trusting(trust):
        target = staged(spec, run, profile, settings or {}, out, resume, progress, report)
        target.hear(spec, report)
        by_row = target.scores_by_row(spec, "evaluate", "calibrate")
        (verdicts,) = MembershipStage(spec, (None,), prior).judged(target, by_row)
        if score_file:
            score_file.write(target, target.rows("evaluate"), verdicts.scores, verdicts.flagged)
        return embedding_document(target, spec, verdicts)


def embedding_document(
    target: Target, spec: EmbeddingAttack, verdicts: Verdicts
) -> EmbeddingDocument:
    figures = membership_figures(verdicts)
    frame = framing(target, [spec], target.rows("evaluate"), prior=verdicts.prior)
    frame["counts"] = frame["counts"].model_copy(update={"calibration": 0})
    frame["warnings"] += _doubts(target, figures.tpr)
    return EmbeddingDocument(
        **frame,
        embedding=EmbeddingFigures(
            method=spec.name,
            precision=figures.precision,
            recall=figures.tpr,
            fpr=figures.fpr,
            auc=figures.auc,
            by_round=_by_round(target.seat, spec, target.hear(spec)),
        ),
        test_accuracy=target.final.test_accuracy,
    )


def _doubts(target: Target, recall: Figure | None) -> Iterator[str]:
    if target.run.manifest.recording:
        yield (
            "The attacker takes the server to average, or to step by training.learning_rate. If it "
            "does more, words that it moves count as the others', and the precision is too low."
        )
    elif recall and recall.value < 1 and not target.run.manifest.defences:
        yield (
            "Some texts moved their words by less than float32's rounding, and were missed. That "
            "is no defence: with a higher learning rate or fewer clients they would show."
        )


def _by_round(seat: Seat, spec: EmbeddingAttack, heard: Heard) -> Sequence[EmbeddingCheckpoint]:
    truth, rows = seat.truth, seat.candidates
    own = truth.owner[rows] == truth.clients.index(seat.client)
    scored = (truth.role[rows] == "evaluate") & ~own
    member, points = truth.member[rows][scored], []
    for number in heard.checkpoints:
        flagged = heard.scores(number)[scored] > (spec.decision or 0)
        figures = {"precision": member[flagged], "recall": flagged[member], "fpr": flagged[~member]}
        points.append(
            EmbeddingCheckpoint(round=number, **{k: share(v) for k, v in figures.items()})
        )
    return points
