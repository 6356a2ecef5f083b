"""The sites, labels and people that an adversary recognises best."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.core.truth import CANARIES, Role
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.audit.selection import Outcome
from cia_cli.kinds.membership import rates_for, threshold_at
from cia_cli.schema.documents.audit import RATES, SMALLEST_GROUP, Exposure, PersonLeak
from cia_cli.schema.documents.base import Figure
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.chance import chance_of, chance_of_gap
from cia_cli.stats.intervals import TAIL, auc, share, share_by_group
from cia_cli.stats.thresholds import Threshold

_FEWEST_PEOPLE = 10
# A threshold from a site's few records is unsure, so it takes this much evidence of a difference.
_DIFFERENT = 0.001
_SCORED: tuple[Role, ...] = ("evaluate", "calibrate", "select")


@dataclass(frozen=True, eq=False)
class _Group:
    """A site's or a label's scored records, under one attack."""

    case: RunCase
    attack: Outcome
    usual: Threshold
    rows: Ints
    is_site: bool

    @cached_property
    def members(self) -> Ints:
        return self._having(self.rows, "evaluate", member=True)

    @cached_property
    def threshold(self) -> Threshold:
        """A site whose own non-members score unlike the others' gets one that is set on those."""
        own, scores = self._having(self.rows, "calibrate", "select"), self.attack.answer
        if not self.is_site or len(own) < SMALLEST_GROUP:
            return self.usual
        every, units = self.case.truth.rows("calibrate", "select", member=False), self.case.units
        chance = chance_of_gap(scores[every], np.isin(every, own), units[every])
        if min(chance, 1 - chance) > _DIFFERENT / 2:
            return self.usual
        rate = max(cast(float, self.usual.fpr_target), 1 / (len(own) + 1))
        return Threshold.calibrated(scores[own], rate, units[own])

    def flagged(self, rows: Ints, tail: float = TAIL) -> Figure:
        interval = partial(share_by_group, groups=self.case.units[rows], tail=tail)
        return cast(Figure, self.threshold.measure(self.attack.answer[rows], interval))

    def exposure(self, name: str | None, tpr: Figure, attacks: int) -> Exposure:
        case, others = self.case, self._having(self.rows, "evaluate")
        stands_out = self.is_site and tpr.value > cast(float, self.threshold.fpr_target)
        chance = self._chance() if stands_out else None
        return Exposure(
            name=name,
            members=len(self.members),
            groups=None if case.dataset.groups is None else len({*case.units[self.members]}),
            tpr=tpr,
            fpr=self.flagged(others) if len(others) >= SMALLEST_GROUP else None,
            method=self.attack.spec.name,
            own_threshold=self.threshold is not self.usual,
            p_value=None if chance is None else min(chance * attacks, 1),
        )

    def _chance(self) -> float | None:
        """Against its own non-members. Everyone's will do where cia dealt the records at random."""
        case, rows = self.case, self.rows
        if case.dataset.sites is None and not case.is_attached:
            rows = np.union1d(rows, case.truth.rows(*_SCORED, member=False))
        if (member := case.truth.member[rows := case.dataset.in_content_order(rows)]).all():
            return None
        labels = case.dataset.label_groups[rows]
        return chance_of(self.attack.answer[rows], member, case.units[rows], labels)

    def _having(self, rows: Ints, *roles: Role, member: bool = False) -> Ints:
        truth = self.case.truth
        return np.compress(np.isin(truth.role[rows], roles) & (truth.member[rows] == member), rows)


def worst(among: Sequence[Exposure]) -> Exposure | None:
    return max(among, key=lambda each: (each.tpr.low, each.tpr.value), default=None)


def small_sites(assessments: Sequence[Assessment], sites: Sequence[Exposure]) -> int:
    """How many of the members' sites have too few scored records for a figure of their own."""
    case = assessments[0].case
    rows = np.flatnonzero(case.truth.member & ~np.isin(case.truth.role, CANARIES))
    if len(assessments) == 1 and assessments[0].name == "participant":
        rows = rows[~case.held_by_participant[rows]]
    holders = len(np.unique(case.sites_of(rows)[0])) if sites else 0
    return max(holders - sum(site.name is not None for site in sites), 0)


def exposures(assessments: Sequence[Assessment], is_site: bool) -> list[Exposure]:
    """Of each site or each label, under the attack and the participant that do best on it."""
    tried: dict[str | None, list[_Group]] = defaultdict(list)
    for assessment in assessments:
        case, rows = assessment.case, assessment.case.rows(*_SCORED)
        labels = case.dataset.label_groups[rows], case.dataset.group_names
        evaluated = case.truth.member[rows] & (case.truth.role[rows] == "evaluate")
        large = list(_large(*(case.sites_of(rows) if is_site else labels), evaluated))
        for attack in assessment.membership:
            usual = threshold_at(case, attack.answer, rates_for(case)[0])
            for name, inside in large:
                tried[name].append(_Group(case, attack, usual, rows[inside], is_site))
    found = []
    for name, groups in tried.items():
        tail = TAIL / len(tried) / len(groups)
        figures = {each: each.flagged(each.members, tail) for each in groups}
        best = max(groups, key=lambda each: (figures[each].low, figures[each].value))
        high = max(each.flagged(each.members).high for each in groups)
        tpr = figures[best].model_copy(update={"high": high})
        found.append(best.exposure(name, tpr, len(groups)))
    return found


def _large(places: Ints, names: Sequence[str], scored: Flags) -> Iterator[tuple[str | None, Flags]]:
    """Those with enough `scored` records, and then the rest together, without a name."""
    small = np.zeros(len(places), dtype=bool)
    for place, name in enumerate(names):
        if (scored & (inside := places == place)).sum() >= SMALLEST_GROUP:
            yield name, inside
        else:
            small |= inside
    if (small & scored).sum() >= SMALLEST_GROUP:
        yield None, small


def person_leak(case: RunCase, scores: Floats) -> PersonLeak | None:
    """A person scores the sum of its records' standardised scores, over their number's root."""
    if (groups := case.dataset.groups) is None:
        return None
    reference, trained = scores[case.rows("calibrate")], groups[np.flatnonzero(case.truth.member)]

    def people(role: Role, member: bool) -> Floats:
        rows = case.rows(role, member=member)
        rows = rows if member else rows[~np.isin(groups[rows], trained)]
        # By the quartiles, since a rank would cap what a well-recognised record adds.
        low, middle, high = np.quantile(reference, [0.25, 0.5, 0.75])
        z = np.arcsinh((scores[rows] - middle) / (high - low or 1))
        places = np.unique(groups[rows], return_inverse=True)[1]
        return np.asarray(np.bincount(places, z) / np.sqrt(np.bincount(places)))

    members, others = people("evaluate", True), people("evaluate", False)
    calibration = people("calibrate", False)
    if min(map(len, (members, others, calibration))) < _FEWEST_PEOPLE:
        return None
    threshold = Threshold.calibrated(calibration, max(RATES[0], 1 / (len(calibration) + 1)))
    return PersonLeak(
        members=len(members),
        non_members=len(others),
        auc=auc(members, others),
        fpr_target=cast(float, threshold.fpr_target),
        tpr=threshold.measure(members, share),
        fpr=threshold.measure(others, share),
    )
