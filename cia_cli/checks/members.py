"""Did the members train this model? It is shown where an attack tells them from the others.

Records that never trained dilute every figure. They score as non-members do, so the share of the
members among the lowest scores shows how many of them there can be.
"""

from collections.abc import Iterator

import numpy as np

from cia_cli.checks.base import Inspection, check
from cia_cli.kinds.audit.selection import Outcome
from cia_cli.schema.documents.premises import Premise
from cia_cli.stats.intervals import share_by_group
from cia_cli.verdict.leaks import beats_chance

# The shares of the lowest scores that are looked at, and the error that each look may have.
_LOWEST, _TAIL = (0.05, 0.15, 0.5), 0.002


@check()
def members_trained(inspection: Inspection) -> Iterator[Premise]:
    findings = inspection.findings
    if any((each.name, each.status) == ("members", "known") for each in inspection.case.premises):
        return
    trials = (trial for adversary in findings.adversaries for trial in adversary.tried)
    if not (telling := [trial for trial in trials if beats_chance(findings, trial)]):
        cause = "no attack finds the members, so a private model cannot be told from a wrong file"
        yield Premise.of("members", "open", cause)
        return
    least = max(map(_least_trained, inspection.assessments[-1].membership))
    best = max(telling, key=lambda trial: trial.auc.value)
    yield Premise.of("members", "shown", f"the attack {best.title} finds them beyond chance")
    for adversary in inspection.tested:
        for limit in inspection.limits_on(adversary.name):
            seen = (limit.upper_end(adversary) or 0) - limit.chance
            allowed = limit.value - limit.chance
            if limit.value < 1 and least * allowed < seen <= allowed:
                some = f"{least:.0%}" if least > 0.01 else "some"
                cause = (
                    f"the attacks can tell of only {some} of the members that they trained it. If "
                    f"the rest did not, the true {limit.name} may be above its limit"
                )
                yield Premise.of("members", "open", cause, adversaries=(adversary.name,))


def _least_trained(attack: Outcome) -> float:
    case, scores = attack.case, attack.answer
    sides = [case.rows("evaluate", "calibrate", "select", member=m) for m in (True, False)]
    most_untrained = 1.0
    for end in np.quantile(scores[sides[1]], _LOWEST):
        members, others = (share_by_group(scores[r] <= end, case.units[r], _TAIL) for r in sides)
        if members and others and others.low:
            most_untrained = min(most_untrained, members.high / others.low)
    return 1 - most_untrained
