"""Did the strongest attacks for each view run, and would they have seen a leak?"""

from collections.abc import Iterator

import torch
from scipy import stats

from cia_cli.base.errors import listed
from cia_cli.checks.base import Inspection, check
from cia_cli.federation.caveats import has_learnt
from cia_cli.schema.documents.audit import AdversaryResult
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import HOLDS, MembershipAttack, PropertyAttack
from cia_cli.sources.run_case import RunCase

_LEAST_COVERAGE, _LEVEL = 0.5, 0.01


@check()
def strong_enough(inspection: Inspection) -> Iterator[Premise]:
    for adversary in inspection.tested:
        only = (adversary.name,)
        for cause, remedy in _weaknesses(inspection, adversary):
            yield Premise.of("power", "open", cause, remedy, adversaries=only)
        for each in inspection.findings.skipped:
            if each.failed and each.view in (None, *HOLDS[adversary.name]):
                what = f"the attack {each.name}" if each.name else "a plugin"
                cause = f"{what} failed, and might have found more"
                yield Premise.of("power", "failed", cause, each.reason, adversaries=only)
        rehearsed = ", and found the leak in a rehearsal" * (adversary.control.outcome == "found")
        cause = f"the strongest attacks ran{rehearsed}"
        yield Premise.of("power", "shown", cause, adversaries=only)


def _weaknesses(inspection: Inspection, adversary: AdversaryResult) -> Iterator[tuple[str, str]]:
    """Each as a cause and a remedy."""
    case, findings, view = inspection.case, inspection.findings, adversary.name
    kind = PropertyAttack if inspection.is_about_property(view) else MembershipAttack
    strongest = {(s.kind, n) for n, s in installed().of_kind(kind).items() if s.carries_gate}
    lacking = [s for s in findings.skipped if s.view == view and (s.kind, s.name) in strongest]
    if left_out := [each.name for each in lacking if each.why == "choice"]:
        cause = f"the audit left out {listed(left_out)}, which may find more"
        yield cause, "Audit without --quick, --only and --skip."
    # For a table of predictions, the check on its references takes this part.
    # Without a base, the check on the base takes the part of the attacks that compare with one.
    is_checked = "weights" not in case.offers or (case.task.form.generates and not case.base)
    for each in (e for e in lacking if e.why == "gap" and not (is_checked and view == "model")):
        yield f"the attack {each.name} could not work here, and may find more", each.reason
    if kind is PropertyAttack:
        return
    if (control := adversary.control).outcome == "missed":
        cause = "the attacks missed the leak in a rehearsal, so the audit could not see"
        yield cause, "Check that --model and the training's settings are those that trained."
    elif control.outcome == "not run" and not left_out:
        remedy = "A rehearsal takes about 50 non-members, and a model that cia can train."
        yield f"the positive control was not run: {control.reason}", remedy
    if "weights" in case.offers and not left_out and (adversary.coverage or 0) < _LEAST_COVERAGE:
        cause = f"the attacks read only {adversary.coverage or 0:.0%} of the trained parameters"
        yield cause, "Add a plugin with a rule for the model's other layers."
    if case.plan and not (case.recipe.defences.may_add_noise or _has_learnt(case)):
        cause = "the model has learnt nothing, so it says nothing about one that has"
        yield cause, "Check the data, and train for longer or at another learning rate."


def _has_learnt(case: RunCase) -> bool:
    """A model of a rare class may never name it, and still rank it well."""
    if (learnt := has_learnt(case.dataset, case.truth, case.final)) or case.task.form.costly:
        return learnt
    records = case.records("evaluate", member=True)
    outputs = torch.tensor(case.signals.logits(case.rounds[-1].result(), records))
    own = case.task.precise_losses(outputs, records.labels)
    swapped = case.task.precise_losses(outputs.roll(1, 0), records.labels)
    return bool(stats.ttest_rel(own, swapped, alternative="less").pvalue < _LEVEL)
