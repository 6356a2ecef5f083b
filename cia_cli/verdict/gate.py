"""Judges a limit. It is `within` only if the figure is, and each of its premises holds."""

import math
from functools import partial
from typing import cast

from cia_cli.schema.documents.audit import (
    RATES,
    SMALLEST_GROUP,
    AdversaryResult,
    Findings,
    Judgement,
)
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.specs import HOLDS, ViewName
from cia_cli.stats.intervals import TAIL, proportion
from cia_cli.stats.thresholds import calibration_to_settle
from cia_cli.verdict.limits import Limit

_MOST_NEEDED = 10**6


def judge(limit: Limit, findings: Findings) -> Judgement:
    if limit.field == "epsilon":
        return _judge_epsilon(limit, findings)
    adversary = findings.adversary(cast(ViewName, limit.adversary))
    upper_end = limit.upper_end(adversary)
    outcome = partial(Judgement, figure=limit.name, limit=limit.value, upper_end=upper_end)
    if upper_end is None:
        return outcome(outcome="not judged", reason=_why_missing(limit, adversary))
    exposed = _exposed_site(limit, adversary)
    if limit.field == "site" and exposed:
        return outcome(outcome="above", reason=exposed)
    if limit.field != "site" and upper_end > limit.value:
        return outcome(outcome="above")
    for held in map(findings.adversary, HOLDS[adversary.name]):
        if any(figure.low > limit.value for figure in limit.figures(held)):
            return outcome(outcome="above", reason=f"it holds the view {held.name}, which is above")
    if reason := why_unproved(findings, findings.unmet(adversary.name)):
        return outcome(outcome="not judged", reason=reason)
    if limit.field == "site" and (reason := _unsettled_site(limit, adversary)):
        return outcome(outcome="not judged", reason=reason)
    theirs = [each for each in findings.skipped if each.view in HOLDS[adversary.name]]
    left_out = ", ".join(sorted({each.name for each in theirs if each.why in ("choice", "cost")}))
    gaps = ", ".join(sorted({each.name for each in theirs if each.why == "gap"}))
    remarks = [f"without {left_out}"] * bool(left_out)
    remarks += [f"with a gap where {gaps} could not work"] * bool(gaps)
    remarks += [f"but {exposed}"] * bool(exposed and (limit.field, limit.rate) == ("tpr", RATES[0]))
    return outcome(outcome="within", reason=", ".join(remarks) or None)


def _judge_epsilon(limit: Limit, findings: Findings) -> Judgement:
    """Canaries can only refute an epsilon. What passes one is the premise `privacy`."""
    claimed = findings.claim.epsilon if findings.claim else None
    outcome = partial(Judgement, figure=limit.name, limit=limit.value, upper_end=claimed)
    if findings.epsilon and (lower := findings.epsilon.lower) > limit.value:
        reason = f"canaries show that epsilon is at least {lower:.3g}"
        return outcome(outcome="above", upper_end=lower, reason=reason)
    if claimed is not None and claimed > limit.value:
        return outcome(outcome="above", reason=f"the training promises only {claimed:.3g}")
    privacy = [each for each in findings.premises if each.name == "privacy"]
    if not privacy:
        return outcome(outcome="not judged", reason="nothing shows that this epsilon holds")
    if why := why_unproved(findings, [each for each in privacy if not each.holds]):
        return outcome(outcome="not judged", reason=why)
    return outcome(outcome="within", reason=privacy[0].cause)


def why_unproved(findings: Findings, unmet: list[Premise]) -> str | None:
    if not findings.premises:
        return "no premise was checked"
    if not unmet:
        return None
    first, others = unmet[0], dict.fromkeys(p.name for p in unmet if p.name != unmet[0].name)
    state = "has failed" if first.status == "failed" else "is open"
    also = f" (also unmet: {', '.join(others)})" if others else ""
    return f"the premise {first.name} {state}, since {first.cause}{also}"


def _why_missing(limit: Limit, adversary: AdversaryResult) -> str:
    if limit.field == "property":
        return "no property attack was run with that view"
    if adversary.strongest is None:
        return f"not tested: {adversary.reason}"
    for at in adversary.strongest.rates:
        if at.fpr_target == limit.rate and at.tpr is None:
            return f"that rate needs {at.calibration_needed:,} calibration non-members"
    if limit.field == "site":
        return f"no site has {SMALLEST_GROUP} scored members (--client-column names the sites)"
    return "nothing was flagged" if adversary.sources_tried else "source inference is not tested"


def _exposed_site(limit: Limit, adversary: AdversaryResult) -> str | None:
    if (site := adversary.worst_site) is None or site.tpr.low <= limit.value:
        return None
    return f"{site.title} is at {site.tpr.low:.0%} or more"


def _unsettled_site(limit: Limit, adversary: AdversaryResult) -> str | None:
    worst = max(adversary.sites, key=lambda site: site.tpr.high)
    if worst.tpr.high > limit.value:
        needed = _members_to_settle(worst.tpr.value, limit.value, len(adversary.sites))
        have, unit = (worst.groups, "groups") if worst.groups else (worst.members, "members")
        more = f"about {needed:,} scored {unit} in place of {have:,}"
        if needed <= have:
            more = f"{calibration_to_settle(RATES[0]):,} calibration non-members or more"
        return f"{worst.title} could lie on either side, and needs {more}"
    if adversary.small_sites and limit.value < 1:
        needed = max(_members_to_settle(0, limit.value, 1), SMALLEST_GROUP)
        return f"{adversary.small_sites:,} site(s) need at least {needed:,} scored members each"
    return None


def _members_to_settle(share: float, limit: float, sites: int) -> int:
    """How many put the interval on one side of the `limit`, if the `share` holds."""
    count = SMALLEST_GROUP
    while count < _MOST_NEEDED:
        low = proportion(share * count, count, TAIL / sites).low
        if low > limit or proportion(share * count, count).high <= limit:
            break
        count = math.ceil(1.1 * count)
    return count
