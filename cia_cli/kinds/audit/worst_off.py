"""The sites, labels and people that an adversary recognises best."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.core.truth import CANARIES, Role
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.audit.breakdown import large_groups, sites_of
from cia_cli.kinds.membership import rates_for
from cia_cli.schema.documents.audit import RATES, Exposure, PersonLeak
from cia_cli.schema.documents.base import Figure
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.clusters import share_by_group
from cia_cli.stats.intervals import TAIL, auc, proportion, share
from cia_cli.stats.thresholds import Threshold

_FEWEST_PEOPLE = 10


def exposures_of(assessment: Assessment) -> dict[str, Any]:
    """The fields of an adversary's result."""
    case, rows = assessment.case, assessment.case.rows("evaluate")
    sites = _exposures(assessment, *sites_of(case, rows))
    classes = _exposures(assessment, case.dataset.label_groups[rows], case.dataset.group_names)
    others = np.flatnonzero(case.truth.member & ~np.isin(case.truth.role, CANARIES))
    if assessment.name == "participant":
        others = others[~case.held_by_participant[others]]
    holders = len(np.unique(sites_of(case, others)[0])) if sites else 0
    return {
        "sites": sites,
        "small_sites": max(holders - sum(site.name is not None for site in sites), 0),
        "worst_site": _worst(sites),
        "worst_class": _worst(classes),
        "person": _person(case, assessment.strongest.answer),
    }


def _worst(exposures: Sequence[Exposure]) -> Exposure | None:
    return max(exposures, key=lambda each: (each.tpr.low, each.tpr.value), default=None)


def _exposures(assessment: Assessment, groups: Ints, names: Sequence[str]) -> list[Exposure]:
    """Each under the attack that does best on it, at one threshold for all groups."""
    case, attacks = assessment.case, assessment.membership
    rows, member, rate = case.rows("evaluate"), case.is_member("evaluate"), rates_for(case)[0]
    calibration, large = case.rows("calibrate"), list(large_groups(groups, names, member))
    thresholds = [Threshold.calibrated(each.answer[calibration], rate) for each in attacks]
    people = case.dataset.groups

    def figures(inside: Ints, tail: float) -> Iterator[Figure]:
        def interval(hits: Flags) -> Figure | None:
            if people is None:
                return proportion(hits.sum(), len(hits), tail)
            return share_by_group(hits, people[inside], tail)

        for attack, threshold in zip(attacks, thresholds, strict=True):
            yield cast(Figure, threshold.measure(attack.answer[inside], interval))

    exposures = []
    for name, group in large:
        inside = rows[group & member]
        best = max(
            figures(inside, TAIL / len(large) / len(attacks)), key=lambda f: (f.low, f.value)
        )
        tpr = best.model_copy(update={"high": max(each.high for each in figures(inside, TAIL))})
        count = None if people is None else len(np.unique(people[inside]))
        exposures.append(Exposure(name=name, members=len(inside), groups=count, tpr=tpr))
    return exposures


def _person(case: RunCase, scores: Floats) -> PersonLeak | None:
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
