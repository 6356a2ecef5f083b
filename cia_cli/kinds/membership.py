"""Scores a membership attack against the truth, and lets one rank guesses at a record."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, get_args

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.progress import Partial
from cia_cli.core.records import Records
from cia_cli.core.task import FORMS
from cia_cli.data.variants import Variants
from cia_cli.kinds.base import BUILT_IN, ScoringKind, common_fields, scores_by_row
from cia_cli.schema.documents.attacks import (
    MembershipDocument,
    MembershipFigures,
    MembershipPoint,
    MembershipUnderWay,
)
from cia_cli.schema.documents.audit import RATES, AnyAttack
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MembershipAttack, Spec, ViewName
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import auc_by_group, exactly, share_by_group
from cia_cli.stats.prior import require_prior, restated_precision
from cia_cli.stats.thresholds import Threshold, calibration_needed, require_rate
from cia_cli.threat.runner import checked

DEFAULT_FPR = 0.1
ORACLE = "oracle"
"""The ideal attack, which flags exactly the members. It reads the truth, so it is no plugin."""
Attackers = Mapping[ViewName, MembershipAttack]
"""Each adversary's attack, the widest view last."""


@dataclass(frozen=True, eq=False)
class Verdicts:
    """An attack's scores on the evaluated records, at one threshold, beside the truth."""

    method: str
    scores: Floats
    threshold: Threshold
    member: Flags
    groups: Ints
    """Records with the same number, such as one person's, are not independent."""
    prior: float | None = None

    @property
    def flagged(self) -> Flags:
        return self.threshold.flag(self.scores)

    def share(self, hits: Flags, among: Flags) -> Figure | None:
        return share_by_group(hits[among], self.groups[among])

    def at_prior(self, precision: Figure | None) -> Figure | None:
        if precision is None or self.prior is None:
            return precision
        return restated_precision(precision, float(self.member.mean()), self.prior)


def membership_figures(verdicts: Verdicts) -> MembershipFigures:
    scores, member, measure = verdicts.scores, verdicts.member, verdicts.threshold.measure
    figures = MembershipFigures(
        method=verdicts.method,
        auc=auc_by_group(scores, member, verdicts.groups),
        precision=verdicts.at_prior(measure(scores, partial(verdicts.share, member))),
        tpr=measure(scores, partial(verdicts.share, among=member)),
        fpr=measure(scores, partial(verdicts.share, among=~member)),
        true_positives=int(verdicts.flagged[member].sum()),
        false_positives=int(verdicts.flagged[~member].sum()),
    )
    if verdicts.method != ORACLE:
        return figures
    ideal = {"auc": exactly(1), "precision": exactly(1), "tpr": exactly(1), "fpr": exactly(0)}
    return figures.model_copy(update=ideal)


def membership_document(
    case: RunCase, specs: Sequence[Spec], verdicts: Sequence[Verdicts], prior: float | None = None
) -> MembershipDocument:
    points = [
        MembershipPoint(fpr_target=each.threshold.fpr_target, mia=membership_figures(each))
        for each in verdicts
    ]
    fields = common_fields(case, specs, case.rows("evaluate"), points[0].fpr_target, prior)
    return MembershipDocument(**fields, mia=points[0].mia, points=points)


def checked_rates(fpr: float | Sequence[float], prior: float | None) -> tuple[float, ...]:
    """The rates asked for, after the checks on them and the prior that need no run."""
    rates = (fpr,) if isinstance(fpr, float | int) else tuple(fpr)
    for rate in rates:
        require_rate(rate)
    require_prior(prior)
    return rates


@dataclass(frozen=True)
class MembershipStage:
    spec: MembershipAttack | None
    """None for the oracle."""
    rates: tuple[float | None, ...]
    """None stands for the attack's own decision."""
    prior: float | None

    @classmethod
    def named(cls, method: str, fpr: float | Sequence[float], prior: float | None) -> Self:
        rates = checked_rates(fpr, prior)
        if method == ORACLE:
            return cls(None, rates or (None,), prior)
        spec = installed().find(MembershipAttack, method, also_known=(ORACLE,))
        return cls(spec, rates or (DEFAULT_FPR if spec.decision is None else None,), prior)

    @property
    def specs(self) -> list[MembershipAttack]:
        return [self.spec] if self.spec else []

    def verdicts(self, case: RunCase) -> list[Verdicts]:
        """The verdicts on the evaluated records, in content order, at each threshold."""
        for rate in filter(None, self.rates):
            require_rate(rate, len(case.truth.rows("calibrate")))
        if self.spec is None:
            member, groups = case.is_member("evaluate"), case.units[case.rows("evaluate")]
            # It flags no non-member, so no prior changes its figures.
            ideal = member.astype(float)
            return [Verdicts(ORACLE, ideal, Threshold(0.5, r), member, groups) for r in self.rates]
        case.listener(Partial(MembershipUnderWay(method=self.spec.name, fpr_targets=self.rates)))
        MEMBERSHIP.require(case, self.spec)
        # Scored as one set, so that the attack cannot treat the calibration records differently.
        return self.judged(case, scores_by_row(case, self.spec, "evaluate", "calibrate"))

    def judged(self, case: RunCase, scores: Floats) -> list[Verdicts]:
        """The same, from scores that are indexed by the data set's rows."""
        assert self.spec is not None
        rows, own = case.rows("evaluate"), Threshold(self.spec.decision or 0)
        thresholds = (threshold_at(case, scores, rate) if rate else own for rate in self.rates)
        truth = case.truth.member[rows], case.units[rows]
        return [Verdicts(self.spec.name, scores[rows], t, *truth, self.prior) for t in thresholds]


def threshold_at(case: RunCase, scores: Floats, rate: float) -> Threshold:
    """The one for that false-positive rate. The `scores` are indexed by the data set's rows."""
    rows = case.rows("calibrate")
    return Threshold.calibrated(scores[rows], rate, case.units[rows])


def rates_for(case: RunCase) -> tuple[float, ...]:
    """Those of the audit's rates that can be set; failing that, one that can."""
    size = len(case.truth.rows("calibrate"))
    possible = tuple(rate for rate in RATES if calibration_needed(rate) <= size)
    return possible or (max(DEFAULT_FPR, 1 / (size + 1)),)


def audit_verdicts(case: RunCase, spec: MembershipAttack, scores: Floats) -> list[Verdicts]:
    """At the audit's rates, and at the attack's own decision."""
    own = () if spec.decision is None else (None,)
    return MembershipStage(spec, (*rates_for(case), *own), prior=None).judged(case, scores)


class Membership(ScoringKind[MembershipAttack]):
    spec = MembershipAttack

    def require(self, case: TrainingCase, spec: MembershipAttack) -> None:
        if spec.reads != "outputs" and "weights" not in case.offers:
            raise NotApplicableError(
                f"{spec.name} needs the model's weights.", "Audit the model with --weights."
            )
        if spec.reads not in case.offers:
            raise NotApplicableError(
                f"{spec.name} is for a fine-tune whose base or checkpoints are published.",
                "Name those with --base or --checkpoints.",
            )
        if spec.labels and not case.task.form.suits(spec.labels):
            what = "language models" if FORMS[spec.labels].generates else f"labels of {spec.labels}"
            raise NotApplicableError(
                f"{spec.name} is for {what}.", "Choose another attack. `cia plugins` lists them."
            )

    def judge(self, case: RunCase, spec: MembershipAttack, answer: Floats) -> list[AnyAttack]:
        return [membership_document(case, [spec], audit_verdicts(case, spec, answer))]


MEMBERSHIP = BUILT_IN["membership"] = Membership()


def quick_attacks(case: RunCase, view: ViewName) -> list[MembershipAttack]:
    """The cheap attacks with that view that apply. The strongest of the simplest comes first."""
    found = []
    for spec in installed().of_kind(MembershipAttack).values():
        with suppress(NotApplicableError):
            if (spec.kind, spec.view, spec.cost) == (MembershipAttack.kind, view, "low"):
                MEMBERSHIP.require(case, spec)
                found.append(spec)
    return sorted(found, key=lambda spec: (len(spec.granted), not spec.carries_gate))


def attackers_of(case: RunCase, method: str | None) -> Attackers:
    """The one of that name, or else the usual one for each view that the run allows."""
    if method:
        spec = installed().find(MembershipAttack, method)
        if spec.kind != "membership":
            raise NotApplicableError(f"{method} cannot score guesses.", "Leave out --method.")
        MEMBERSHIP.require(case.seen_by(spec), spec)
        return {spec.view: spec}
    possible = (view for view in get_args(ViewName) if case.obstacle(view) is None)
    return {view: spec for view in possible for spec in quick_attacks(case, view)[:1]}


def scored(case: RunCase, spec: MembershipAttack, guesses: Records) -> Floats:
    """The attack gets them in content order, which does not tell the true ones."""
    _, firsts, places = np.unique(guesses.hashes, return_index=True, return_inverse=True)
    scores = checked(spec, case.attack(spec, guesses[firsts]), (len(firsts),))
    return np.asarray(scores[places])


def by_value(case: RunCase, spec: MembershipAttack, variants: Variants, rows: Ints) -> Floats:
    """Rows x values. The true value tends to score highest."""
    return scored(case, spec, variants.every(rows)).reshape(-1, len(rows)).T
