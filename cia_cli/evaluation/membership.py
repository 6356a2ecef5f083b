"""Scores a membership attack against the truth."""

from dataclasses import dataclass

from cia_cli.arrays import Flags, Floats
from cia_cli.documents.attacks import MembershipFigures
from cia_cli.documents.base import Figure
from cia_cli.evaluation.intervals import auc, exactly, share
from cia_cli.evaluation.prior import restated_precision
from cia_cli.evaluation.thresholds import Threshold

ORACLE = "oracle"
"""The ideal attack, which flags exactly the members. It reads the truth, so it is no plugin."""


@dataclass(frozen=True, eq=False)
class Verdicts:
    """An attack's scores on the evaluated records, at one threshold, beside the truth."""

    method: str
    scores: Floats
    threshold: Threshold
    member: Flags
    prior: float | None = None

    @classmethod
    def of_oracle(cls, member: Flags, fpr_target: float | None = None) -> "Verdicts":
        # It flags no non-member, so no prior changes its figures.
        return cls(ORACLE, member.astype(float), Threshold(0.5, fpr_target), member)

    @property
    def flagged(self) -> Flags:
        return self.threshold.flag(self.scores)

    def at_prior(self, precision: Figure | None) -> Figure | None:
        if precision is None or self.prior is None:
            return precision
        return restated_precision(precision, float(self.member.mean()), self.prior)


def membership_figures(verdicts: Verdicts) -> MembershipFigures:
    scores, member, measure = verdicts.scores, verdicts.member, verdicts.threshold.measure
    figures = MembershipFigures(
        method=verdicts.method,
        auc=auc(scores[member], scores[~member]),
        precision=verdicts.at_prior(measure(scores, lambda flagged: share(member[flagged]))),
        tpr=measure(scores[member], share),
        fpr=measure(scores[~member], share),
        true_positives=int(verdicts.flagged[member].sum()),
        false_positives=int(verdicts.flagged[~member].sum()),
    )
    if verdicts.method != ORACLE:
        return figures
    ideal = {"auc": exactly(1), "precision": exactly(1), "tpr": exactly(1), "fpr": exactly(0)}
    return figures.model_copy(update=ideal)
