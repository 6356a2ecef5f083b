"""From a run to its findings: the attacks, then each adversary in turn."""

from collections.abc import Sequence
from typing import Any

from cia_cli.base.progress import Partial, track
from cia_cli.checks.blind import blind_control_of_records
from cia_cli.checks.problems import problems_of
from cia_cli.data.caveats import copied
from cia_cli.kinds.audit.assessment import Assessment, delta_for
from cia_cli.kinds.audit.breakdown import break_down
from cia_cli.kinds.audit.canaries import bound_epsilon
from cia_cli.kinds.audit.caveats import about_findings
from cia_cli.kinds.audit.control import control_of_model, control_of_rounds
from cia_cli.kinds.audit.recoveries import recoveries, sensitive_columns
from cia_cli.kinds.audit.selection import Attempts, Selection, audit_specs
from cia_cli.kinds.audit.worst_off import exposures_of
from cia_cli.kinds.membership import rates_for
from cia_cli.schema.documents.audit import (
    WORST_SITE,
    AdversaryResult,
    AnyAttack,
    BlindControl,
    Findings,
    Verdict,
)
from cia_cli.schema.documents.participant import PropertyDocument
from cia_cli.schema.specs import MAY_USE
from cia_cli.sources.caveats import about_run
from cia_cli.sources.run_case import RunCase
from cia_cli.workflows.unknown import judge_unknown

# Well above the rate, which a site of easy records can pass without any leak.
_EXPOSED = 0.1


def examine(
    case: RunCase, selection: Selection, with_breakdowns: bool = True, by_round: bool = True
) -> Findings:
    attempts, specs, columns = Attempts(case, selection), audit_specs(), sensitive_columns(case)
    for spec in track(specs, "Attacks", len(specs), case.listener):
        if attempts.attempt(spec):
            case.listener(Partial(tuple(attempts.documents)))

    documents = attempts.documents
    adversaries, assessments = [], []
    for name in track(MAY_USE, "Controls and breakdowns", len(MAY_USE), case.listener):
        reason = case.obstacle(name)
        assessment = None if reason else Assessment.of(name, case, attempts.outcomes)
        if assessment is None or not assessment.membership:
            reason = reason or "no membership attack that it could use was run"
            adversaries.append(AdversaryResult(name=name, verdict="not tested", reason=reason))
            continue
        adversary = _controlled(assessment)
        if with_breakdowns:
            # For a language model, each earlier global model would take a pass of its own.
            is_cheap = case.task.labels != "tokens" or assessment.strongest.spec.view != "model"
            breakdown = break_down(
                assessment.case, assessment.strongest, rates_for(case)[0], by_round and is_cheap
            )
            adversary = adversary.model_copy(update={"breakdown": breakdown})
        adversaries.append(adversary)
        assessments.append(assessment)
        if name == "server" and assessment.sources:
            documents += assessment.documents
    documents += recoveries(case, columns, assessments)
    problems = list(problems_of(case, assessments, adversaries))
    adversaries = [_with_other_kinds(adversary, documents) for adversary in adversaries]

    findings = Findings(
        verdict=_verdict(adversaries),
        adversaries=adversaries,
        attacks=documents,
        skipped=attempts.skipped,
        not_applicable=attempts.not_applicable,
        warnings=[],
        train_accuracy=case.final.train_accuracy,
        test_accuracy=case.final.test_accuracy,
        quality=case.task.quality_name,
        defences=case.defences,
        declared_defences=list(case.declared_defences),
        problems=problems,
        epsilon=bound_epsilon(case, assessments),
        rows=None if case.profile.records.members else len(case.dataset.records),
        rows_trained=int(case.truth.member.sum()),
        delta=delta_for(case),
        participant=case.participant,
        all_updates_stored=case.run.has_all_updates,
        all_rounds_stored=case.run.has_all_rounds,
        unfit_to_judge=case.unfit_to_judge,
        has_batch_norm=case.layout.has_statistics,
        augmented=case.profile.training.augment != "none",
        recorded=case.run.manifest.recording is not None,
        from_predictions=not case.has_model,
        copied_share=float(copied(case.dataset, case.truth).mean()),
        blind=_blind_control(case),
        unknown=judge_unknown(case, assessments),
    )
    theirs = (warning for document in documents for warning in document.warnings)
    warnings = [*about_run(case, []), *theirs, *about_findings(case, findings)]
    return findings.model_copy(update={"warnings": list(dict.fromkeys(warnings))})


def _controlled(assessment: Assessment) -> AdversaryResult:
    case, spec = assessment.case, assessment.strongest.spec
    control = (
        control_of_model(assessment)
        if assessment.name == "model"
        else control_of_rounds(assessment)
    )
    adversary, exposures = assessment.adversary(), exposures_of(assessment)
    # Where nothing is found, an attack on a narrower view may be the strongest by chance.
    reader = (spec.kind, spec.name)
    if spec.view != assessment.name and control.method:
        reader = ("membership", control.method)
    found: dict[str, Any] = {"control": control, "coverage": case.coverage.get(reader)}
    site = exposures["worst_site"]
    if not adversary.shown_by and site and site.tpr.low >= _EXPOSED:
        found |= {"verdict": "leak", "shown_by": [WORST_SITE]}
    elif control.outcome == "missed" and adversary.verdict != "leak":
        reason = "its attacks missed the leak in a rehearsal, so the audit could not see"
        found |= {"verdict": "not tested", "reason": reason}
    return adversary.model_copy(update=found | exposures)


def _verdict(adversaries: Sequence[AdversaryResult]) -> Verdict:
    verdicts = {each.verdict for each in adversaries}
    if "leak" in verdicts:
        return "leak"
    blind = any(each.control.outcome == "missed" for each in adversaries)
    return "no evidence" if "no evidence" in verdicts and not blind else "not tested"


def _with_other_kinds(
    adversary: AdversaryResult, documents: Sequence[AnyAttack]
) -> AdversaryResult:
    if not (judged := [shown for each in documents if (shown := each.leak_to(adversary.name))]):
        return adversary
    usable = [each for each in documents if each.view in MAY_USE[adversary.name]]
    shown_by = [*adversary.shown_by, *(name for name, leak in judged if leak)]
    blind = adversary.control.outcome == "missed"
    aucs = [d.property.auc for d in usable if isinstance(d, PropertyDocument) and d.property.auc]
    return adversary.model_copy(
        update={
            "verdict": "leak" if shown_by else "not tested" if blind else "no evidence",
            "shown_by": shown_by,
            "property_auc": max(aucs, key=lambda auc: auc.high, default=None),
        }
    )


def _blind_control(case: RunCase) -> BlindControl | None:
    """A split that `cia` drew needs none."""
    if not case.profile.records.members:
        return None
    sides = (case.records("evaluate", "calibrate", "fit", member=m) for m in (True, False))
    return blind_control_of_records(*map(case.without_model, sides))
