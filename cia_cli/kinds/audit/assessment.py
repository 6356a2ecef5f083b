"""The attacks in one adversary's hands: their figures, and which is the strongest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

from cia_cli.kinds.audit.selection import Outcome
from cia_cli.kinds.chain import Chain
from cia_cli.kinds.membership import audit_verdicts, membership_document
from cia_cli.kinds.source import judge_sources
from cia_cli.schema.documents.attacks import (
    ChainDocument,
    ChainPoint,
    MembershipDocument,
    SourceFigures,
)
from cia_cli.schema.documents.audit import RATES, AtRate, Trial
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MAY_USE, ChainAttack, MembershipAttack, SourceAttack, ViewName
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.strength import empirical_epsilon, roc, strength, telling_threshold
from cia_cli.stats.thresholds import calibration_needed

_DELTA = 1e-5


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
        own = [each for each in outcomes if each.participant in (None, case.participant)]
        # Widest view first, which is what wins where the select records cannot tell.
        usable = [each for view in MAY_USE[name][::-1] for each in own if each.spec.view == view]
        membership = [each for each in usable if isinstance(each.spec, MembershipAttack)]
        sources = [each for each in own if isinstance(each.spec, SourceAttack) and each in usable]
        return cls(name, case.seen_by(name), membership, sources)

    @cached_property
    def strongest(self) -> Outcome:
        return max(self.membership, key=lambda attack: self._strength(attack) or 0)

    @cached_property
    def searcher(self) -> Outcome | None:
        """The strongest attack that can score arbitrary records, as attribute inference needs."""
        able = [each for each in self.membership if each.spec.kind == MembershipAttack.kind]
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
            rule = max(installed().of_kind(ChainAttack).values(), key=lambda s: s.carries_gate)
            by_client = best.answer[case.rows("evaluate")]
            write = Chain(case, rule, best.spec, by_client, case.run.last_round).document
        return [write([a.spec], audit_verdicts(case, a.spec, a.answer)) for a in self.membership]

    @cached_property
    def trials(self) -> dict[Outcome, Trial]:
        return {a: self._trial(a, d) for a, d in zip(self.membership, self.documents, strict=True)}

    @cached_property
    def source_figures(self) -> dict[Outcome, SourceFigures]:
        case, rows, last = self.case, self.case.rows("evaluate"), self.case.run.last_round
        return {s: judge_sources(case, s.spec, s.answer[rows], rows, last) for s in self.sources}

    def _strength(self, attack: Outcome) -> float | None:
        return strength(*(attack.answer[self.case.rows("select", member=m)] for m in (True, False)))

    def _trial(self, attack: Outcome, document: MembershipDocument | ChainDocument) -> Trial:
        case, delta, rows = self.case, delta_for(self.case), self.case.rows("evaluate")
        known, calibration = case.rows("select", member=True), case.rows("calibrate")
        at = telling_threshold(attack.answer[known], attack.answer[calibration], delta)
        scores, member = attack.answer[rows], case.truth.member[rows]
        return Trial(
            method=attack.spec.name,
            view=attack.spec.view,
            auc=document.mia.auc,
            rates=[_at_rate(document, rate) for rate in RATES],
            empirical_epsilon=empirical_epsilon(scores[member] > at, scores[~member] > at, delta),
            strength=self._strength(attack),
            roc=roc(scores, member),
            p_value=attack.p_value,
            participant=attack.participant,
        )


def _at_rate(document: MembershipDocument | ChainDocument, rate: float) -> AtRate:
    figures = {}
    for point in (point for point in document.points if point.fpr_target == rate):
        figures = {"tpr": point.mia.tpr, "fpr": point.mia.fpr}
        if isinstance(point, ChainPoint):
            figures |= {"chain_accuracy": point.chain.accuracy, "chain_recall": point.chain.recall}
    return AtRate(fpr_target=rate, calibration_needed=int(calibration_needed(rate)), **figures)
