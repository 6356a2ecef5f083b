"""One trial: trains a setting, measures its quality, and attacks it if it could be chosen."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from cia_cli.base.errors import DivergenceError
from cia_cli.base.progress import Listener
from cia_cli.core.held_out import Figures
from cia_cli.kinds.audit.adversary import adversary_figures, assessments_of, with_property
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.audit.effort import is_too_dear
from cia_cli.kinds.audit.selection import Attempts, Selection
from cia_cli.kinds.quality import metrics_of, site_metrics
from cia_cli.runs.manifest import write_json
from cia_cli.schema.documents.audit import RATES, AdversaryResult, Skipped
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.documents.defences import DefenceUse, Guarantee
from cia_cli.schema.documents.protect import SearchTrial
from cia_cli.schema.specs import PropertyAttack, SourceAttack, Spec, ViewName
from cia_cli.sources.case import reads_change
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import auc, exactly
from cia_cli.stats.resolution import distance_of_auc, distance_of_tpr
from cia_cli.verdict.limits import Limit
from cia_cli.workflows.cells import Planned
from cia_cli.workflows.protect.aims import BY_DISTANCE, Aims
from cia_cli.workflows.protect.records import for_attacks, for_quality
from cia_cli.workflows.protect.space import Point

_UNMEASURED = 1.0
"""The excess of a figure that is missing."""


@dataclass(frozen=True)
class PlannedTrial(Planned):
    number: int
    defence: str | None
    point: Point
    least_merit: float
    """With less, it is not attacked."""


@dataclass(frozen=True)
class _QuickAttacks(Selection):
    """The attacks that bear on the limits, and need no training of their own."""

    limits: Sequence[Limit] = ()

    @classmethod
    def on(cls, limits: Sequence[Limit]) -> "_QuickAttacks":
        return cls(frozenset(), frozenset(), limits=limits)

    def excludes(self, spec: Spec, case: RunCase | None = None) -> Skipped | None:
        # Under noise, the attack that is usually the strongest on the rounds may not be.
        is_quick = spec.cost == "low" or spec.carries_gate or spec.view != "model"
        is_quick &= "training_recipe" not in spec.granted and not (case and is_too_dear(spec, case))
        if is_quick and any(_bears(spec, each) for each in self.limits if each.adversary):
            return None
        about = {"name": spec.name, "kind": spec.kind, "view": spec.view}
        return Skipped(**about, reason="no trial needs it", failed=False, why="choice")


def _bears(spec: Spec, limit: Limit) -> bool:
    if isinstance(spec, SourceAttack):
        return limit.field in ("source", "chain_accuracy", "chain_recall")
    if isinstance(spec, PropertyAttack):
        return limit.field == "property"
    # The narrower views of the rounds take as long again, and seldom show more than the own.
    return spec.view in ("model", limit.adversary)


def tried(
    aims: Aims, journal: Path, planned: PlannedTrial, run: Path, progress: Listener
) -> SearchTrial:
    """It is written into the `journal` by the process that made it, and its run is then deleted."""
    about = {key: getattr(planned, key) for key in ("number", "defence", "settings", "point")}
    try:
        found = _figures(aims, planned.trained(run, progress), planned.least_merit)
    except DivergenceError as error:
        found = {"state": "failed", "reason": error.cause}
    write_json(journal / f"{planned.number}.json", trial := SearchTrial(**about, **found))
    shutil.rmtree(run)
    return trial


def guarantee_of(uses: Sequence[DefenceUse]) -> Guarantee | None:
    return min(filter(None, (use.guarantee for use in uses)), key=lambda g: g.epsilon, default=None)


def leak_of(
    limit: Limit, adversaries: Sequence[AdversaryResult], own: Guarantee | None
) -> Figure | None:
    """The figure that a gate goes by."""
    if limit.field == "epsilon":
        return exactly(own.epsilon) if own else None
    figures = (f for a in adversaries if a.name == limit.adversary for f in limit.figures(a))
    return max(figures, key=lambda each: each.high, default=None)


def _figures(aims: Aims, case: RunCase, least_merit: float) -> dict[str, Any]:
    dealt, guarantee = case.run.truth(), guarantee_of(case.defences)
    found: dict[str, Any] = {"guarantee": guarantee}
    found["metrics"] = metrics_of(held_out := for_quality(case, dealt))
    if aims.merit(found["metrics"]) < least_merit:
        return found | {"state": "outdone"}
    shortfalls = list(_shortfalls(aims, held_out, found["metrics"]))
    if aims.is_proved_by(guarantee) and not shortfalls:
        # Today's attacks find far less than a guarantee allows.
        return found | {"state": "proved", "excess": -max(aims.distances.values(), default=1)}
    attempts = Attempts(for_attacks(case, dealt), _QuickAttacks.on(aims.on_leak))
    attempts.attempt_all()
    for each in (each for each in attempts.skipped if each.failed):
        reason = f"The attack {each.name} failed: {each.reason}"
        return found | {"state": "failed", "reason": reason}
    tested = {view: assessments_of(view, attempts.case, attempts.outcomes) for view in aims.views}
    documents = attempts.documents(case.participant)
    results = [with_property(adversary_figures(own), documents) for own in tested.values() if own]
    leakage, excesses = {each.name: leak_of(each, results, guarantee) for each in aims.on_leak}, []
    for limit in aims.on_leak:
        if limit.field in BY_DISTANCE and (own := tested[cast(ViewName, limit.adversary)]):
            excesses.append(_distance(limit, own, results) - aims.distances[limit.name])
        elif (figure := leakage[limit.name]) is None:
            excesses.append(_UNMEASURED)
        elif limit.field != "epsilon" or figure.high > limit.value:
            excesses.append(figure.high / limit.value - 1)
    excess = max([*excesses, *shortfalls], default=-_UNMEASURED)
    state = "within" if excess <= 0 else "above"
    return found | {"state": state, "leakage": leakage, "excess": excess}


def _shortfalls(aims: Aims, case: RunCase, metrics: Figures) -> Iterator[float]:
    """Of each limit on the quality that is not met."""
    for limit in aims.on_quality:
        is_by_site = limit.name != limit.metric
        every = [site.metrics for site in site_metrics(case)] if is_by_site else [metrics]
        for figure in filter(None, (each.get(limit.metric) for each in every)):
            if (excess := limit.excess(figure)) > 0:
                yield excess / (figure.high - figure.low or math.inf) or _UNMEASURED


def _distance(
    limit: Limit, assessments: Sequence[Assessment], results: Sequence[AdversaryResult]
) -> float:
    """How far the members stand out.

    It goes by the AUC, which varies far less than a TPR at 1% does, unless a few members stand
    out further than that would have it.
    """
    distances = []
    for assessment in assessments:
        case = assessment.case
        sides = [case.rows("evaluate", "calibrate", member=m) for m in (True, False)]
        for attack, trial in assessment.trials.items():
            area, tpr = auc(*(attack.answer[rows] for rows in sides)), trial.rates[0].tpr
            # The search favours trials that look safe by chance, which half a standard error makes
            # up for. The outputs of a model differ by chance between two sets of records in every
            # trial alike, so those attacks get as much less.
            leads = attack.spec.view != "model" or reads_change(attack.spec)
            end = area.high if leads else area.low
            distances.append(distance_of_auc(area.value + (end - area.value) / 4))
            if tpr and limit.field != "auc":
                sure = (tpr.value + tpr.low) / 2 if leads and attack.spec.carries_gate else tpr.low
                distances.append(distance_of_tpr(sure, RATES[0]))
    sites = (site for each in results if each.name == limit.adversary for site in each.sites)
    by_site = (distance_of_tpr(site.tpr.low, RATES[0]) for site in sites if limit.field == "site")
    return max([*distances, *by_site])
