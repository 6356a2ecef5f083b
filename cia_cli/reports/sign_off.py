"""What the person who signs reads first: the worst off, the premises, and what was covered."""

import math
from collections.abc import Iterator

from cia_cli.reports.wording import passed, skips
from cia_cli.schema.documents.audit import RATES, AuditDocument, Findings, Severity
from cia_cli.schema.documents.premises import Status
from cia_cli.verdict.limits import is_on_quality
from cia_cli.verdict.steps import trained_on_few

HEADLINES = {"searched": "Chosen by a search.", "weak-attacks": "The attacks are weak here."}
"""The caveats that stand beside the verdict, by their codes."""


def premise_rows(findings: Findings) -> Iterator[tuple[str, Status, str]]:
    """Each as its name, its status and why. Only one that is not everyone's names adversaries."""
    everyone = {name for each in findings.premises for name in each.adversaries}
    for each in findings.premises:
        whose = "" if everyone <= {*each.adversaries} else f"For {', '.join(each.adversaries)}: "
        yield each.name, each.status, whose + each.words


def premises_that_hold(findings: Findings) -> Iterator[str]:
    """Those that hold for every adversary without the user's word."""
    doubted = {each.name for each in findings.premises if each.status not in ("known", "shown")}
    if names := list(dict.fromkeys(p.name for p in findings.premises if p.name not in doubted)):
        yield f"Known or shown: {', '.join(names)}."


def limits_the_leak(audit: AuditDocument) -> bool:
    return not all(is_on_quality(each.figure) for each in audit.gate)


def tone(audit: AuditDocument, level: Severity) -> str:
    """The style of the verdict's box. Only a pass without a serious leak looks like one."""
    outcomes = {each.outcome for each in audit.gate}
    if level in ("critical", "high") or outcomes & {"above", "below"}:
        return "alarm"
    if level in ("moderate", "unknown") or not passed(audit.gate):
        return "warning"
    return "passed" if limits_the_leak(audit) else ""


def vouching(findings: Findings) -> Iterator[str]:
    if facts := findings.vouched:
        yield f"Vouched for by the user, and not checked: {', '.join(facts)}."


def worst_off(findings: Findings) -> Iterator[str]:
    """For the widest view that finds a leak."""
    for adversary in [each for each in findings.adversaries if each.verdict == "leak"][-1:]:
        groups = {"site": adversary.worst_site, "label": adversary.worst_class}
        named = [
            f"the {kind} {each.name}, with {each.tpr.value:.0%} recognised "
            f"(at least {each.tpr.low:.0%})"
            for kind, each in groups.items()
            if each and each.name is not None and each.tpr.low > RATES[0]
        ]
        if named:
            yield f"Worst off: {', and '.join(named)}."


def covered(findings: Findings) -> Iterator[str]:
    if tested := [each for each in findings.adversaries if each.strongest and each.counts]:
        methods, counts = {t.method for a in tested for t in a.tried}, tested[-1].counts
        assert counts is not None
        yield (
            f"{len(methods)} membership attack(s), on {counts.members:,} members and "
            f"{counts.non_members:,} outsiders."
        )
    found = [each for each in tested if each.control.outcome == "found"]
    if found and findings.from_predictions:
        yield "The outputs are fine enough to show records that were learnt by heart."
    elif found:
        least = math.floor(100 * min(each.coverage or 0 for each in found))
        share = "all" if least == 100 else f"at least {least}%"
        yield (
            f"{len(found)} of the {len(tested)} attackers found the leak in a rehearsal on this "
            f"model, and read {share} of its trained parameters."
        )


def not_covered(findings: Findings) -> Iterator[str]:
    if findings.rows and findings.rows_trained and trained_on_few(findings):
        yield (
            f"Only {findings.rows_trained / findings.rows:.0%} of the {findings.rows:,} rows "
            "trained this simulation. A training on all of them may leak otherwise."
        )
    if not any(each.sources_tried for each in findings.adversaries):
        yield "Naming a record's client (source inference): not tested."
    yield from skips(findings.skipped)
    if findings.from_predictions:
        yield (
            "Only these outputs were attacked. The model itself may give away far more: a forest's "
            "leaves, support vectors and nearest neighbours hold training records."
        )
        yield "Outputs alone do not show whether the non-members' inputs are like the members'."
    if findings.claim_is_untested:
        yield "The claimed epsilon was not tested, for lack of canaries (--canaries)."
