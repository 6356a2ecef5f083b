"""What one adversary learns: its strongest attack, and whether any beats chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.kinds.audit.selection import Outcome
from cia_cli.kinds.chain import Chain
from cia_cli.kinds.membership import audit_verdicts, membership_document
from cia_cli.kinds.source import judge_sources
from cia_cli.schema.documents.attacks import ChainDocument, ChainPoint, MembershipDocument
from cia_cli.schema.documents.audit import RATES, AdversaryResult, AtRate, Trial
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MAY_USE, ChainAttack, MembershipAttack, ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.clusters import auc_by_group, share_by_group
from cia_cli.stats.strength import chance_of, empirical_epsilon, roc, strength, telling_threshold
from cia_cli.stats.thresholds import Threshold, calibration_needed

_DELTA = 1e-5
_LEVEL = 0.01


def delta_for(case: RunCase) -> float:
    guarantees = (defence.guarantee for defence in case.defences)
    return next((each.delta for each in guarantees if each), _DELTA)


@dataclass(frozen=True)
class Assessment:
    name: ViewName
    case: RunCase
    membership: Sequence[Outcome]
    sources: Sequence[Outcome]

    @classmethod
    def of(cls, name: ViewName, case: RunCase, outcomes: Sequence[Outcome]) -> "Assessment":
        views = MAY_USE[name]
        # Widest view first, which is what wins where the select records cannot tell.
        usable = [each for view in views[::-1] for each in outcomes if each.spec.view == view]
        membership = [each for each in usable if isinstance(each.spec, MembershipAttack)]
        sources = [each for each in outcomes if each.spec.kind == "source" and each in usable]
        return cls(name, case.seen_by(name), membership, sources)

    @cached_property
    def strongest(self) -> Outcome:
        return max(self.membership, key=lambda attack: self._strength(attack) or 0)

    @cached_property
    def searcher(self) -> Outcome | None:
        """The strongest of those that score any guess. Other kinds are called in other ways."""
        able = [attack for attack in self.membership if attack.spec.kind == "membership"]
        return max(able, key=lambda attack: self._strength(attack) or 0, default=None)

    @cached_property
    def best_source(self) -> Outcome | None:
        rows = self.case.rows("select", member=True)
        owner = self.case.truth.owner[rows]
        right = {s: (s.answer[rows].argmax(axis=1) == owner).sum() for s in self.sources}
        return max(right, key=right.__getitem__, default=None)

    @cached_property
    def documents(self) -> list[MembershipDocument | ChainDocument]:
        """One for each membership attack: its chain, where there is a source attack."""
        case, write = self.case, cast(Any, partial(membership_document, self.case))
        if best := self.best_source:
            rule, rows = installed().find(ChainAttack, "sequential"), case.rows("evaluate")
            write = Chain(case, rule, best.spec, best.answer[rows], case.run.last_round).document
        return [write([a.spec], audit_verdicts(case, a.spec, a.answer)) for a in self.membership]

    def adversary(self) -> AdversaryResult:
        case, rows = self.case, self.case.rows("evaluate")
        trials, shown_by = {}, []
        for attack, document in zip(self.membership, self.documents, strict=True):
            trials[attack] = trial = self._trial(attack, document)
            if attack is self.strongest:
                shown = trial.auc.low > 0.5 or any(at.beats_chance for at in trial.rates)
            else:
                # It was not named beforehand, so it has to allow for the number of attacks.
                points = [point.mia for point in document.points]
                chance = chance_of(attack.answer[rows], case.truth.member[rows], points)
                shown = chance * len(self.membership) <= _LEVEL
            if shown:
                shown_by.append(trial.method)
        last = case.run.last_round
        sources = {s: judge_sources(case, s.spec, s.answer[rows], rows, last) for s in self.sources}
        source = sources[self.best_source] if self.best_source else None
        if source and source.accuracy.low > source.label_only_accuracy.high:
            shown_by.append(f"source {source.method}")
        return AdversaryResult(
            name=self.name,
            verdict="leak" if shown_by else "no evidence",
            counts=self.documents[0].counts,
            strongest=trials[self.strongest],
            tried=list(trials.values()),
            shown_by=shown_by,
            source=source or "not tested",
            sources_tried=list(sources.values()),
        )

    def _strength(self, attack: Outcome) -> float | None:
        return strength(*(attack.answer[self.case.rows("select", member=m)] for m in (True, False)))

    def _trial(self, attack: Outcome, document: MembershipDocument | ChainDocument) -> Trial:
        case, delta, rows = self.case, delta_for(self.case), self.case.rows("evaluate")
        known, calibration = case.rows("select", member=True), case.rows("calibrate")
        at = telling_threshold(attack.answer[known], attack.answer[calibration], delta)
        scores, member = attack.answer[rows], case.truth.member[rows]
        area, rates = document.mia.auc, [_at_rate(document, rate) for rate in RATES]
        if case.dataset.groups is not None:
            groups = np.unique(case.dataset.groups[rows], return_inverse=True)[1]
            area = auc_by_group(scores, member, groups)
            rates = [
                _by_group(at, attack.answer[calibration], scores, member, groups) for at in rates
            ]
        return Trial(
            method=attack.spec.name,
            view=attack.spec.view,
            auc=area,
            rates=rates,
            empirical_epsilon=empirical_epsilon(scores[member] > at, scores[~member] > at, delta),
            strength=self._strength(attack),
            roc=roc(scores, member),
        )


def _at_rate(document: MembershipDocument | ChainDocument, rate: float) -> AtRate:
    figures = {}
    for point in (point for point in document.points if point.fpr_target == rate):
        figures = {"tpr": point.mia.tpr, "fpr": point.mia.fpr}
        if isinstance(point, ChainPoint):
            figures |= {"chain_accuracy": point.chain.accuracy, "chain_recall": point.chain.recall}
    return AtRate(fpr_target=rate, calibration_needed=int(calibration_needed(rate)), **figures)


def _by_group(
    at: AtRate, calibration: Floats, scores: Floats, member: Flags, groups: Ints
) -> AtRate:
    if at.tpr is None:
        return at
    measure = Threshold.calibrated(calibration, at.fpr_target).measure
    tpr, fpr = (
        measure(scores[side], partial(share_by_group, groups=groups[side]))
        for side in (member, ~member)
    )
    return at.model_copy(update={"tpr": tpr, "fpr": fpr})
