"""The limits of a search, and what a trial has to reach for its confirmation to pass them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.core.held_out import Figures
from cia_cli.schema.documents.audit import RATES, SMALLEST_GROUP
from cia_cli.schema.documents.defences import Guarantee
from cia_cli.schema.metrics import Metric
from cia_cli.schema.specs import ViewName
from cia_cli.sources.case import TrainingCase
from cia_cli.stats import resolution
from cia_cli.stats.caps import auc_cap
from cia_cli.stats.thresholds import calibration_needed
from cia_cli.verdict.limits import AT_EVERY_SITE, Limit, is_on_quality
from cia_cli.verdict.quality import QualityLimit
from cia_cli.workflows.protect.records import distance_error

# An audit passes only if each of its ten or so attacks does. With odds under the first figure for
# one that finds nothing, it hardly ever would. The search aims at the second.
_HOPELESS, _SURE = 0.75, 0.95
# A trial cannot tell a smaller distance from none.
_LEAST_AIM = 0.1
BY_DISTANCE = ("tpr", "site", "auc")


@dataclass(frozen=True)
class Aims:
    on_leak: tuple[Limit, ...]
    on_quality: tuple[QualityLimit, ...]
    metric: Metric
    distances: Mapping[str, float]
    """By a limit's name: how far the members may stand out (see `stats.resolution`)."""
    error: float = 0
    """The standard error of a trial's distance."""

    @classmethod
    def of(cls, limits: Mapping[str, float], metric: str | None, case: TrainingCase) -> "Aims":
        """Refuses limits that no training of the `case` could be shown to meet."""
        metrics = {each.name: each for each in case.task.metrics}
        if metric is not None and metric not in metrics:
            raise unknown_name("metric", metric, metrics)
        on_quality = []
        for name in filter(is_on_quality, limits):
            known = metrics.get(name.removeprefix(AT_EVERY_SITE))
            is_floor = known and known.higher_is_better
            on_quality.append(QualityLimit(name, limits[name], "below" if is_floor else "above"))
            on_quality[-1].require_among(case.task.metrics)
            if (
                name.startswith(AT_EVERY_SITE)
                and case.sites_of(case.rows("calibrate"))[0].max() < 0
            ):
                cause = f"{name} cannot be measured, since the held-out records have no sites."
                raise InputError(cause, "Name their column with --client-column.")
        on_leak = limits_on_leak(limits)
        for limit in on_leak:
            require_measurable(limit, case)
        distances = {lim.name: _aim(lim, case) for lim in on_leak if lim.field in BY_DISTANCE}
        main, error = (
            metrics[metric or next(iter(metrics))],
            distance_error(case) if distances else 0,
        )
        return cls(on_leak, tuple(on_quality), main, distances, error)

    @property
    def views(self) -> set[ViewName]:
        return {cast(ViewName, each.adversary) for each in self.on_leak if each.adversary}

    @property
    def epsilon(self) -> float | None:
        return next((each.value for each in self.on_leak if each.field == "epsilon"), None)

    def merit(self, metrics: Figures) -> float:
        """Higher is better."""
        if (figure := metrics.get(self.metric.name)) is None:
            return -math.inf
        return figure.value if self.metric.higher_is_better else -figure.value

    def tolerance(self, metrics: Figures) -> float:
        """About one standard error. A training that is worse by less counts as equally good."""
        figure = metrics.get(self.metric.name)
        return (figure.high - figure.low) / 4 if figure else 0

    def is_proved_by(self, guarantee: Guarantee | None) -> bool:
        """Whether no attack at all could pass the limits."""

        def holds(limit: Limit, guarantee: Guarantee) -> bool:
            if limit.field == "epsilon":
                return guarantee.epsilon <= limit.value
            if limit.field == "auc":
                cap = auc_cap(guarantee.epsilon, guarantee.delta)
                return guarantee.cap_rows == 1 and cap <= limit.value
            is_capped = limit.field in ("tpr", "site", "recall") and guarantee.tpr_cap is not None
            return is_capped and (guarantee.tpr_cap or 0) <= limit.value

        return guarantee is not None and all(holds(each, guarantee) for each in self.on_leak)


def limits_on_leak(limits: Mapping[str, float]) -> tuple[Limit, ...]:
    found = tuple(Limit.named(*each) for each in limits.items() if not is_on_quality(each[0]))
    if not found:
        raise InputError(
            "The search needs a limit on the leak, and "
            + (f"{next(iter(limits))} is no figure of it." if limits else "none is given."),
            "Name an adversary and a figure, as in --limit server.tpr=0.1 or --limit "
            "model.auc=0.6. Or give --limit epsilon=8.",
        )
    return found


def require_measurable(limit: Limit, case: TrainingCase) -> None:
    for cause, remedy in _obstacles(limit, case):
        raise InputError(f"No training can meet {limit.name}={limit.value:g}: {cause}.", remedy)


def _obstacles(limit: Limit, case: TrainingCase) -> Iterator[tuple[str, str]]:
    chance = 1 / len(case.truth.clients) if limit.field == "source" else limit.chance
    if limit.value <= chance:
        yield f"even a guess reaches {chance:.3g}", "Give a higher limit."
    if limit.field in ("source", "chain_accuracy", "chain_recall") and limit.adversary != "server":
        yield "only the server can name a record's client", "Limit the adversary server."
    if limit.field == "property" and not case.profile.data.property:
        yield "the run has no property", "Train it with --property COLUMN."
    if limit.field == "site" and _members(limit, case) < SMALLEST_GROUP:
        yield f"a site has under {SMALLEST_GROUP} scored members", f"Limit {limit.adversary}.tpr."
    have, more = len(case.truth.rows("calibrate")), _for_more_records(case)
    if limit.rate and have < (needed := calibration_needed(limit.rate)):
        cause = f"that rate takes {needed:,.0f} non-members to set, and the audit has {have:,}"
        yield cause, more.format(math.ceil(10 * needed / have) / 10)
    if (
        limit.field in BY_DISTANCE
        and (least := _upper_end(limit, case)(0, _HOPELESS)) > limit.value
    ):
        factors = (1.5, 2, 3, 5, 10, 30)
        enough = (n for n in factors if _upper_end(limit, case, n)(0, _SURE) <= limit.value)
        higher = f"Give a limit of {math.ceil(100 * _upper_end(limit, case)(0.2, _SURE)) / 100:g}."
        cause = f"on so few records, the interval reaches {least:.3f} even where nothing leaks"
        yield cause, higher + "".join(f" Or: {more.format(n)}" for n in list(enough)[:1])


def _for_more_records(case: TrainingCase) -> str:
    if case.is_attached:
        return "Give {:g} times as many members and non-members."
    return "Train with split.members and split.test {:g} times as large."


def _aim(limit: Limit, case: TrainingCase) -> float:
    upper_end = _upper_end(limit, case, by_unit=True)
    return max(resolution.farthest_within(limit.value, lambda d: upper_end(d, _SURE)), _LEAST_AIM)


def _upper_end(
    limit: Limit, case: TrainingCase, factor: float = 1, by_unit: bool = False
) -> Callable[[float, float], float]:
    """The confirmation's, by the distance and the odds, with `factor` times the records."""
    pools = [case.truth.rows(role, member=False) for role in ("evaluate", "calibrate")]
    counts = [len(case.one_of_each_unit(rows) if by_unit else rows) for rows in pools]
    others, calibration = (round(factor * each) for each in counts)
    members = round(factor * _members(limit, case, by_unit))
    if limit.field == "auc":
        return partial(resolution.auc_upper_end, members, others)
    rate = limit.rate or RATES[0]
    calibration = max(calibration, int(calibration_needed(rate)))
    return partial(resolution.tpr_upper_end, members, calibration, rate)


def _members(limit: Limit, case: TrainingCase, by_unit: bool = False) -> int:
    """How many the confirmation scores for that limit, at its smallest site if it is by site."""
    rows = case.truth.rows("evaluate", member=True)
    if limit.adversary == "participant":
        rows = rows[~case.held_by_participant[rows]]
    rows = case.one_of_each_unit(rows) if by_unit else rows
    sites = case.sites_of(rows)[0].tolist()
    return min(map(sites.count, set(sites)), default=0) if limit.field == "site" else len(rows)
