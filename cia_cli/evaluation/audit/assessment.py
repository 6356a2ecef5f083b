"""What one adversary learns: its strongest attack, and whether any beats chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cia_cli.evaluation.audit.selection import Scored
from cia_cli.evaluation.case import Target
from cia_cli.evaluation.kinds.chain import Link
from cia_cli.evaluation.kinds.membership import DEFAULT_FPR, MembershipStage
from cia_cli.evaluation.kinds.source import judge_sources
from cia_cli.schema.documents.attacks import (
    ChainDocument,
    ChainPoint,
    MembershipDocument,
    SourceFigures,
)
from cia_cli.schema.documents.audit import RATES, Adversary, AtRate, Trial
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import MAY_USE, ChainAttack, MembershipAttack, SourceAttack, ViewName
from cia_cli.stats.strength import (
    chance_of,
    empirical_epsilon,
    roc,
    strength,
    telling_threshold,
)
from cia_cli.stats.thresholds import calibration_needed

_DELTA = 1e-5
_LEVEL = 0.01


def rates_for(target: Target) -> tuple[float, ...]:
    """Those of the audit's rates that can be set; failing that, one that can."""
    size = len(target.truth.rows("calibrate"))
    possible = tuple(rate for rate in RATES if calibration_needed(rate) <= size)
    return possible or (max(DEFAULT_FPR, 1 / (size + 1)),)


def delta_for(target: Target) -> float:
    guarantees = (defence.guarantee for defence in target.run.manifest.defences)
    return next((each.delta for each in guarantees if each), _DELTA)


def attack_document(
    target: Target, attack: Scored[MembershipAttack], link: Link | None = None
) -> MembershipDocument | ChainDocument:
    """What `cia attack mia` or `chain` gives at the audit's rates and the attack's own decision."""
    own = () if attack.spec.decision is None else (None,)
    stage = MembershipStage(attack.spec, (*rates_for(target), *own), prior=None)
    verdicts = stage.judged(target, attack.scores)
    return link.document(stage, verdicts) if link else stage.document(target, verdicts)


def source_figures(target: Target, attack: Scored[SourceAttack]) -> SourceFigures:
    rows = target.rows("evaluate")
    return judge_sources(target, attack.spec, attack.scores[rows], rows, target.run.last_round)


@dataclass(frozen=True)
class Assessment:
    name: ViewName
    target: Target
    membership: Sequence[Scored[MembershipAttack]]
    sources: Sequence[Scored[SourceAttack]]

    @classmethod
    def of(
        cls,
        name: ViewName,
        target: Target,
        membership: Sequence[Scored[MembershipAttack]],
        sources: Sequence[Scored[SourceAttack]],
    ) -> "Assessment":
        views = MAY_USE[name]
        # Widest view first, which is what wins where the select records cannot tell.
        usable = [each for view in views[::-1] for each in membership if each.spec.view == view]
        return cls(name, target.facing(name), usable, [s for s in sources if s.spec.view in views])

    @cached_property
    def strongest(self) -> Scored[MembershipAttack]:
        return max(self.membership, key=lambda attack: self._strength(attack) or 0)

    @cached_property
    def link(self) -> Link | None:
        if not self.sources:
            return None
        target, rows = self.target, self.target.rows("select", member=True)
        owner = target.truth.owner[rows]
        best = max(self.sources, key=lambda s: (s.scores[rows].argmax(axis=1) == owner).sum())
        chain, by_client = installed().find(ChainAttack, "sequential"), best.scores
        evaluated, last = target.rows("evaluate"), target.run.last_round
        return Link(target, chain, best.spec, by_client[evaluated], last)

    @cached_property
    def documents(self) -> list[MembershipDocument | ChainDocument]:
        """One for each membership attack: its chain, where there is a source attack."""
        return [attack_document(self.target, attack, self.link) for attack in self.membership]

    def adversary(self) -> Adversary:
        target, rows = self.target, self.target.rows("evaluate")
        trials, shown_by = {}, []
        for attack, document in zip(self.membership, self.documents, strict=True):
            trials[attack] = trial = self._trial(attack, document)
            if attack is self.strongest:
                shown = trial.auc.low > 0.5 or any(at.beats_chance for at in trial.rates)
            else:
                # It was not named beforehand, so it has to allow for the number of attacks.
                points = [point.mia for point in document.points]
                chance = chance_of(attack.scores[rows], target.truth.member[rows], points)
                shown = chance * len(self.membership) <= _LEVEL
            if shown:
                shown_by.append(trial.method)
        sources = {attack.spec.name: source_figures(target, attack) for attack in self.sources}
        source = sources[self.link.source.name] if self.link else None
        if source and source.accuracy.low > source.label_only_accuracy.high:
            shown_by.append(f"source {source.method}")
        return Adversary(
            name=self.name,
            verdict="leak" if shown_by else "no evidence",
            counts=self.documents[0].counts,
            strongest=trials[self.strongest],
            tried=list(trials.values()),
            shown_by=shown_by,
            source=source or "not tested",
            sources_tried=list(sources.values()),
        )

    def _strength(self, attack: Scored[MembershipAttack]) -> float | None:
        return strength(
            *(attack.scores[self.target.rows("select", member=m)] for m in (True, False))
        )

    def _trial(
        self, attack: Scored[MembershipAttack], document: MembershipDocument | ChainDocument
    ) -> Trial:
        target, delta, rows = self.target, delta_for(self.target), self.target.rows("evaluate")
        known, calibration = target.rows("select", member=True), target.rows("calibrate")
        at = telling_threshold(attack.scores[known], attack.scores[calibration], delta)
        scores, member = attack.scores[rows], target.truth.member[rows]
        return Trial(
            method=attack.spec.name,
            view=attack.spec.view,
            auc=document.mia.auc,
            rates=[_at_rate(document, rate) for rate in RATES],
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
