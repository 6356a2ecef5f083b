"""`cia attack embedding`: which texts were in the others' batches?"""

from collections.abc import Iterator, Sequence

from cia_cli.evaluation.case import Target
from cia_cli.evaluation.framing import framing
from cia_cli.evaluation.kinds.membership import Verdicts, membership_figures
from cia_cli.evaluation.seat import Seat
from cia_cli.evaluation.streaming import Heard
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.participant import (
    EmbeddingCheckpoint,
    EmbeddingDocument,
    EmbeddingFigures,
)
from cia_cli.schema.specs import EmbeddingAttack
from cia_cli.stats.intervals import share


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
            by_round=embedding_by_round(target.seat, spec, target.hear(spec)),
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


def embedding_by_round(
    seat: Seat, spec: EmbeddingAttack, heard: Heard
) -> Sequence[EmbeddingCheckpoint]:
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
