"""The gates on a model's quality: a floor under a metric, or a ceiling over an error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cia_cli.base.errors import InputError, listed, unknown_name
from cia_cli.schema.documents.audit import SMALLEST_GROUP, Findings, Judgement, Side
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.metrics import Metric
from cia_cli.verdict.gate import why_unproved
from cia_cli.verdict.limits import AT_EVERY_SITE, is_on_quality

# The metrics are of this model, on records that did not train it, with each person counted once.
PREMISES = ("model", "non-members", "independence")


@dataclass(frozen=True)
class QualityLimit:
    name: str
    """A metric's, which may start with `site.`."""
    value: float
    fails: Side

    def __post_init__(self) -> None:
        if not is_on_quality(self.name):
            raise InputError(
                f"--fail-below is for a model's quality, and {self.name} measures its leak.",
                f"Write --fail-above {self.name}={self.value:g}.",
            )
        if not math.isfinite(self.value):
            raise InputError(f"The limit {self.name}={self.value} is no number.", "Give one.")

    @property
    def metric(self) -> str:
        return self.name.removeprefix(AT_EVERY_SITE)

    def require_among(self, metrics: Sequence[Metric]) -> None:
        """Refuses a limit that does not suit a task with those `metrics`."""
        named, limit = {each.name: each for each in metrics}, f"{self.name}={self.value:g}"
        if (metric := named.get(self.metric)) is None:
            leak = "A limit on the leak names its adversary, as server.tpr does."
            raise unknown_name("metric", self.metric, named, leak * (self.fails == "above"))
        right, better = ("below", "higher") if metric.higher_is_better else ("above", "lower")
        if self.fails != right:
            raise InputError(
                f"A {better} {metric.name} is better, so --fail-{self.fails} would fail the better "
                "models.",
                f"Write --fail-{right} {limit}.",
            )
        if metric.is_share and not 0 <= self.value <= 1:
            raise InputError(
                f"The limit {limit} is not between 0 and 1.", "Give a share, such as 0.8 for 80%."
            )

    def bad_end(self, figure: Figure) -> float:
        return figure.low if self.fails == "below" else figure.high

    def excess(self, figure: Figure) -> float:
        """How far the interval reaches past the limit. At most 0 if it is within it."""
        return (self.bad_end(figure) - self.value) * (-1 if self.fails == "below" else 1)


def judge_quality(limit: QualityLimit, findings: Findings) -> Judgement:
    """It is within only if the whole interval is. For `site.`, that of every site must be."""
    outcome = partial(Judgement, figure=limit.name, limit=limit.value, fails=limit.fails)
    figures: dict[str | None, Figure | None] = {None: findings.metrics.get(limit.metric)}
    if limit.name != limit.metric:
        figures = {site.name: site.metrics.get(limit.metric) for site in findings.site_metrics}
    measured = {site: figure for site, figure in figures.items() if figure}
    if measured:
        site, worst = max(measured.items(), key=lambda each: limit.excess(each[1]))
        end = "lower_end" if limit.fails == "below" else "upper_end"
        outcome = partial(outcome, **{end: limit.bad_end(worst)})
        if limit.excess(worst) > 0:
            reason = f"at the site {site}, the interval reaches {limit.bad_end(worst):.4g}"
            return outcome(outcome=limit.fails, reason=None if site is None else reason)
    if not measured or len(measured) < len(figures):
        return outcome(outcome="not judged", reason=_why_missing(limit, findings))
    unmet = [each for each in findings.premises if each.name in PREMISES and not each.holds]
    if why := why_unproved(findings, unmet):
        return outcome(outcome="not judged", reason=why)
    return outcome(outcome="within")


def _why_missing(limit: QualityLimit, findings: Findings) -> str:
    if findings.metrics.get(limit.metric) is None:
        return f"{limit.metric} is undefined on these outputs and labels"
    if not (sites := findings.site_metrics):
        return "the held-out records have no sites (--client-column names them)"
    if small := [site.name for site in sites if not site.metrics]:
        return f"there are under {SMALLEST_GROUP} held-out records at {listed(small, 3)}"
    lacking = [site.name for site in sites if site.metrics.get(limit.metric) is None]
    return f"{limit.metric} is undefined on the records of {listed(lacking, 3)}"
