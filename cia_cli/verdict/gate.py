"""`--fail-above`: limits on the upper ends of intervals. Missing evidence passes none."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from cia_cli.base.errors import InputError, unknown_name
from cia_cli.schema.documents.audit import (
    RATES,
    SMALLEST_GROUP,
    AdversaryResult,
    Findings,
    Judgement,
    Skipped,
)
from cia_cli.schema.documents.base import Figure
from cia_cli.schema.specs import MAY_USE
from cia_cli.stats.intervals import TAIL, proportion
from cia_cli.stats.thresholds import calibration_to_settle

_COULD_NOT_SEE = "the attacks missed the leak in a rehearsal, so the audit could not see"
_LEAST_COVERAGE, _MOST_NEEDED = 0.5, 10**6
_AT_A_RATE = {"tpr": "tpr", "chain": "chain_accuracy", "recall": "chain_recall"}
_READS_EVERY_LAYER = {
    "participant": "trajectory-participant",
    "aggregate": "trajectory-aggregate",
    "server": "trajectory",
}
_FIGURES = {
    "auc": ("auc", None),
    "site-tpr": ("site", RATES[0]),
    "source": ("source", None),
    "property": ("property", None),
    **{name: (field, RATES[0]) for name, field in _AT_A_RATE.items()},
    **{f"{name}@{rate}": (field, rate) for name, field in _AT_A_RATE.items() for rate in RATES},
}


def parse_limits(assignments: Sequence[str]) -> dict[str, float]:
    """Reads `server.tpr=0.05` strings. Of two limits on one figure, the stricter holds."""
    limits: dict[str, float] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        try:
            Limit.named(name, value := float(text))
        except ValueError as error:
            raise InputError(
                f"--fail-above '{assignment}' gives no number.",
                "Write it as --fail-above server.tpr=0.05.",
            ) from error
        limits[name] = min(value, limits.get(name, value))
    return limits


@dataclass(frozen=True)
class Limit:
    name: str
    adversary: str
    field: str
    rate: float | None
    value: float

    @classmethod
    def all_of(cls, limits: Mapping[str, float]) -> list["Limit"]:
        return [cls.named(name, value) for name, value in limits.items()]

    @classmethod
    def named(cls, name: str, value: float) -> "Limit":
        if name == "epsilon":
            if not value >= 0:
                raise InputError(f"The limit epsilon={value:g} is below 0.", "Give the claim.")
            return cls(name, "", name, None, value)
        adversary, _, figure = name.partition(".")
        if adversary not in MAY_USE:
            raise unknown_name("adversary", adversary, MAY_USE)
        if figure == "epsilon":
            raise InputError(
                "The empirical epsilon is an estimate from below, so it cannot pass a gate.",
                f"Limit {adversary}.tpr or {adversary}.auc instead. With --canaries, epsilon=E "
                "trips when a claim of E is refuted.",
            )
        if figure not in _FIGURES:
            raise unknown_name("figure", figure, _FIGURES)
        if not 0 <= value <= 1:
            raise InputError(
                f"The limit {name}={value:g} is not between 0 and 1.",
                "Give a share, such as 0.05 for 5%.",
            )
        return cls(name, adversary, *_FIGURES[figure], value)

    def judge(self, findings: Findings) -> Judgement:
        if self.field == "epsilon":
            return self._judge_epsilon(findings)
        adversary = next(each for each in findings.adversaries if each.name == self.adversary)
        figures = self._figures(adversary)
        upper_end = max((figure.high for figure in figures), default=None)
        verdict = partial(Judgement, figure=self.name, limit=self.value, upper_end=upper_end)
        if upper_end is None:
            return verdict(outcome="not judged", reason=self._why_missing(adversary))
        if self.field == "site":
            if exposed := self._exposed_site(adversary):
                return verdict(outcome="above", reason=exposed)
            if unsettled := self._unsettled_site(adversary):
                return verdict(outcome="not judged", reason=unsettled)
        elif upper_end > self.value:
            return verdict(outcome="above")
        skipped = [each for each in findings.skipped if self._bears_on(each, adversary)]
        if any(each.failed for each in skipped):
            return verdict(
                outcome="not judged", reason="an attack failed, and might have found more"
            )
        if reason := self._why_too_low(findings, adversary) or self._why_blind(adversary, skipped):
            return verdict(outcome="not judged", reason=reason)
        gaps, left_out = (
            sorted({each.name for each in skipped if each.gap is gap}) for gap in (True, False)
        )
        exposed = (
            self._exposed_site(adversary) if (self.field, self.rate) == ("tpr", RATES[0]) else None
        )
        remarks = (
            left_out and f"without {', '.join(left_out)}",
            gaps and f"with a gap where {', '.join(gaps)} could not work",
            exposed and f"but {exposed}",
        )
        return verdict(outcome="within", reason=", ".join(map(str, filter(None, remarks))) or None)

    def _judge_epsilon(self, findings: Findings) -> Judgement:
        lower = findings.epsilon.lower if findings.epsilon else None
        verdict = partial(Judgement, figure=self.name, limit=self.value, upper_end=lower)
        if lower is None:
            return verdict(outcome="not judged", reason="the run has no canaries (--canaries)")
        if lower > self.value:
            return verdict(outcome="above")
        causes = [findings.unfit_to_judge, *(problem.cause for problem in findings.problems)]
        causes.append(_why_unrehearsed(findings.widest))
        if reason := next(filter(None, causes), None):
            return verdict(outcome="not judged", reason=reason)
        return verdict(
            outcome="within", reason="which proves nothing: the true one may be far higher"
        )

    def _exposed_site(self, adversary: AdversaryResult) -> str | None:
        if (site := adversary.worst_site) is None or site.tpr.low <= self.value:
            return None
        return f"{site.title} is at {site.tpr.low:.0%} or more"

    def _unsettled_site(self, adversary: AdversaryResult) -> str | None:
        worst = max(adversary.sites, key=lambda site: site.tpr.high)
        if worst.tpr.high > self.value:
            needed = _members_to_settle(worst.tpr.value, self.value, len(adversary.sites))
            have, unit = (worst.groups, "groups") if worst.groups else (worst.members, "members")
            more = f"about {needed:,} scored {unit} in place of {have:,}"
            if needed <= have:
                more = f"{calibration_to_settle(RATES[0]):,} calibration non-members or more"
            return f"{worst.title} could lie on either side, and needs {more}"
        if adversary.small_sites and self.value < 1:
            needed = max(_members_to_settle(0, self.value, 1), SMALLEST_GROUP)
            return f"{adversary.small_sites:,} site(s) need at least {needed:,} scored members each"
        return None

    def _why_blind(self, adversary: AdversaryResult, skipped: Sequence[Skipped]) -> str | None:
        control, has_gap = adversary.control, any(each.gap for each in skipped)
        if self.field == "property":
            return None
        # A source attack that ran without its membership twin has had no rehearsal of its own.
        excused = control.outcome == "not run" and self.field == "source" and not has_gap
        if not excused and (reason := _why_unrehearsed(adversary)):
            return reason
        if adversary.coverage is not None and adversary.coverage < _LEAST_COVERAGE:
            return f"the attack read only {adversary.coverage:.0%} of the trained parameters"
        return None

    def _bears_on(self, skipped: Skipped, adversary: AdversaryResult) -> bool:
        alike = (skipped.kind == "property") == (self.field == "property")
        return skipped.view is None or (alike and skipped.view in MAY_USE[adversary.name])

    def _why_too_low(self, findings: Findings, adversary: AdversaryResult) -> str | None:
        if findings.unfit_to_judge:
            return findings.unfit_to_judge
        for problem in findings.problems:
            if adversary.name in problem.views:
                return problem.cause
        if findings.blind and findings.blind.sets_differ:
            return "the members and the non-members differ in source"
        if adversary.name == "server" and not findings.all_updates_stored:
            return "the run does not store all updates (storage.keep_updates)"
        if self.field == "property":
            return None
        if adversary.name != "model" and not findings.all_rounds_stored:
            return "the run does not store all rounds"
        tried = adversary.sources_tried if self.field == "source" else adversary.tried
        reader = _READS_EVERY_LAYER.get(adversary.name)
        unread = reader and all(each.method != reader for each in tried)
        if reader and findings.augmented and not findings.claims_epsilon:
            return "the attacks on updates try only a few of the views that augmentation makes"
        if unread and findings.has_batch_norm:
            return f"only {reader} is adapted to BatchNorm, and it was not run"
        if self.field == "source":
            return None
        if unread and adversary.name != "participant" and findings.embeddings:
            return "the embedding was read only as a participant would read it"
        if all(trial.view != adversary.name for trial in adversary.tried):
            return f"no membership attack with the view '{adversary.name}' was run"
        # Copies score as members do, and use up the false positives that the rate allows.
        if findings.copied_share >= (self.rate or RATES[0]) / 2:
            return "too many test records are copies of members"
        return None

    def _figures(self, adversary: AdversaryResult) -> list[Figure]:
        if self.field == "source":
            return [each.accuracy for each in adversary.sources_tried]
        if self.field == "property":
            return [adversary.property_auc] if adversary.property_auc else []
        if self.field == "site":
            settable = adversary.strongest and adversary.strongest.rates[0].tpr
            return [site.tpr for site in adversary.sites if settable]
        if self.field == "auc":
            return [trial.auc for trial in adversary.tried]
        points = (
            at for trial in adversary.tried for at in trial.rates if at.fpr_target == self.rate
        )
        return [figure for at in points if (figure := getattr(at, self.field))]

    def _why_missing(self, adversary: AdversaryResult) -> str:
        if self.field == "property":
            return "no property attack was run with that view"
        if adversary.strongest is None:
            return f"not tested: {adversary.reason}"
        for at in adversary.strongest.rates:
            if at.fpr_target == self.rate and at.tpr is None:
                return f"that rate needs {at.calibration_needed:,} calibration non-members"
        if self.field == "site":
            return f"no site has {SMALLEST_GROUP} scored members (--client-column names the sites)"
        return (
            "nothing was flagged" if adversary.sources_tried else "source inference is not tested"
        )


def could_vouch(findings: Findings) -> bool:
    """Whether a low figure of the widest view would pass a gate."""
    return Limit.named(f"{findings.widest.name}.auc", 1).judge(findings).outcome == "within"


def _why_unrehearsed(adversary: AdversaryResult) -> str | None:
    if (control := adversary.control).outcome == "not run":
        return f"the positive control was not run: {control.reason or adversary.reason}"
    return _COULD_NOT_SEE if control.outcome == "missed" else None


def _members_to_settle(share: float, limit: float, sites: int) -> int:
    """How many put the interval on one side of the `limit`, if the `share` holds."""
    count = SMALLEST_GROUP
    while count < _MOST_NEEDED:
        low = proportion(share * count, count, TAIL / sites).low
        if low > limit or proportion(share * count, count).high <= limit:
            break
        count = math.ceil(1.1 * count)
    return count
