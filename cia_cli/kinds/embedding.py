"""Embedding membership: which texts were in the others' batches?"""

from collections.abc import Iterator
from typing import Any

import torch

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.core.cache import Tensors
from cia_cli.kinds.base import BUILT_IN, CANDIDATES, ScoringKind, common_fields, spread
from cia_cli.kinds.membership import MEMBERSHIP, MembershipStage, Verdicts, membership_figures
from cia_cli.kinds.streaming import Conclusions, StreamingKind
from cia_cli.schema.documents.audit import AnyAttack
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.participant import (
    EmbeddingCheckpoint,
    EmbeddingDocument,
    EmbeddingFigures,
)
from cia_cli.schema.specs import EmbeddingAttack, Spec
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import share
from cia_cli.threat.observers import ObserverContext
from cia_cli.threat.runner import checked


class Embedding(StreamingKind[EmbeddingAttack], ScoringKind[EmbeddingAttack]):
    spec = EmbeddingAttack

    def require(self, case: TrainingCase, spec: EmbeddingAttack) -> None:
        if case.layout.embedding is None:
            raise NotApplicableError(
                f"The model {case.architecture.name} has no embedding that is trained.",
                "This attack is for text: name its column with --input, and use --model gru.",
            )
        if case.dataset.records.stored.dtype != torch.int64:
            raise NotApplicableError(
                "The records are not the numbers of words, so the embedding's rows are not theirs.",
                "Give text, or a --preprocess that turns it into the embedding's row numbers.",
            )

    def arguments(self, case: TrainingCase, context: ObserverContext) -> tuple[object, ...]:
        return context, case.records(*CANDIDATES)

    def kept(self, case: TrainingCase, spec: Spec, conclusion: Any, rounds: int) -> Tensors:
        return {"scores": torch.tensor(checked(spec, conclusion, case.rows(*CANDIDATES).shape))}

    def scores(
        self, case: RunCase, spec: EmbeddingAttack, rows: Ints, last_round: int | None
    ) -> Floats:
        scores = self.conclusions(case, spec).scores(last_round)
        return spread(case, case.rows(*CANDIDATES), scores)[rows]

    def judge(self, case: RunCase, spec: EmbeddingAttack, answer: Floats) -> list[AnyAttack]:
        (verdicts,) = MembershipStage(spec, (None,), None).judged(case, answer)
        return [*MEMBERSHIP.judge(case, spec, answer), embedding_document(case, spec, verdicts)]


EMBEDDING = BUILT_IN["embedding"] = Embedding()


def embedding_document(
    case: RunCase, spec: EmbeddingAttack, verdicts: Verdicts
) -> EmbeddingDocument:
    figures = membership_figures(verdicts)
    fields = common_fields(case, [spec], case.rows("evaluate"), prior=verdicts.prior, calibration=0)
    fields["warnings"] += _warnings(case, figures.tpr)
    return EmbeddingDocument(
        **fields,
        embedding=EmbeddingFigures(
            method=spec.name,
            precision=figures.precision,
            recall=figures.tpr,
            fpr=figures.fpr,
            auc=figures.auc,
            by_round=list(embedding_by_round(case, spec, EMBEDDING.conclusions(case, spec))),
        ),
        test_accuracy=case.final.test_accuracy,
    )


def _warnings(case: RunCase, recall: Figure | None) -> Iterator[str]:
    if case.run.manifest.recording:
        yield (
            "The attacker takes the server to average, or to step by training.learning_rate. If it "
            "does more, words that it moves count as the others', and the precision is too low."
        )
    elif recall and recall.value < 1 and not case.run.manifest.defences:
        yield (
            "Some texts moved their words by less than float32's rounding, and were missed. That "
            "is no defence: with a higher learning rate or fewer clients they would show."
        )


def embedding_by_round(
    case: TrainingCase, spec: EmbeddingAttack, concluded: Conclusions
) -> Iterator[EmbeddingCheckpoint]:
    truth, rows = case.truth, case.rows(*CANDIDATES)
    scored = (truth.role[rows] == "evaluate") & ~case.held_by_participant[rows]
    member = truth.member[rows][scored]
    for number in concluded.checkpoints:
        flagged = concluded.scores(number)[scored] > (spec.decision or 0)
        precision, recall, fpr = map(share, (member[flagged], flagged[member], flagged[~member]))
        yield EmbeddingCheckpoint(round=number, precision=precision, recall=recall, fpr=fpr)
