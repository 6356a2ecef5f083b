"""Finding little must have a cause, if a rehearsal at the clients' real size finds much."""

from collections.abc import Iterator

from cia_cli.checks.base import Inspection, check
from cia_cli.checks.marks import Marks
from cia_cli.kinds.audit.real_size import at_real_size
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.registry import installed
from cia_cli.schema.specs import Defence
from cia_cli.training.defences import Defences

# Far enough apart that a correct recording seldom falls short by chance, or by a guessed recipe.
_LITTLE_AUC, _MUCH_AUC, _MUCH_TPR = 0.62, 0.75, 0.3


@check(reads="weights")
def unexplained_shortfall(inspection: Inspection) -> Iterator[Premise]:
    """For the widest view of the rounds, where its control was found."""
    widest = [each for each in inspection.assessments if each.name != "model"][-1:]
    is_handed_over = inspection.case.profile.records.members
    if not (widest and is_handed_over and inspection.case.run.has_all_rounds):
        return
    assessment, case, view = widest[0], widest[0].case, widest[0].name
    result, marks = inspection.findings.adversary(view), Marks.of(case)
    shown, failed = marks.borne_out, any(each.status == "failed" for each in case.premises)
    # Noise depends on a client's size and steps, so a smaller rehearsal cannot stand in for it.
    if result.control.outcome != "found" or failed or marks.undeclared or "noisy" in shown:
        return
    highest_auc = max(trial.auc.high for trial in assessment.trials.values())
    tprs = (trial.rates[0].tpr for trial in assessment.trials.values())
    highest_tpr = max((tpr.high for tpr in tprs if tpr), default=1)
    if highest_auc > _LITTLE_AUC and highest_tpr > 0.5:
        return
    spec = next(a.spec for a in assessment.membership if a.spec.name == result.control.method)
    believed = [n for n, each in installed().of_kind(Defence).items() if shown >= set(each.marks)]
    defences = Defences.of(case.profile, filter(believed.__contains__, case.profile.defence))
    if (expected := at_real_size(case, spec, defences, is_compressed=bool(shown))) is None:
        return
    area, tpr = expected
    if (area > _MUCH_AUC and highest_auc <= _LITTLE_AUC) or tpr > max(_MUCH_TPR, 2 * highest_tpr):
        found = "nothing ties the members to the run" if highest_auc <= _LITTLE_AUC else ""
        yield Premise.of(
            "members",
            "failed",
            found or "far fewer members are found than in a rehearsal",
            f"A rehearsal at the clients' size finds about {tpr:.0%} in one round. Check "
            "that --members trained this run, that --model and --preprocess are exactly those that "
            "did, and each update's count. Declare any defence with --defence, and the recipe "
            "with --set training.KEY=VALUE.",
        )
