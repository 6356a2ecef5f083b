"""From a case to its findings: the attacks, each adversary's figures, the premises, the verdict."""

from collections.abc import Iterator, Sequence

from cia_cli.base.progress import track
from cia_cli.checks.base import Inspection, answers
from cia_cli.checks.blind import blind_control_of_records
from cia_cli.data.named import NAMES
from cia_cli.kinds.audit.adversary import adversary_result, assessments_of, with_property
from cia_cli.kinds.audit.assessment import delta_for
from cia_cli.kinds.audit.canaries import bound_epsilon
from cia_cli.kinds.audit.caveats import about_findings
from cia_cli.kinds.audit.recoveries import recoveries, sensitive_columns
from cia_cli.kinds.audit.selection import Attempts, Selection
from cia_cli.kinds.base import on_stored_rounds
from cia_cli.kinds.quality import metrics_of, site_metrics, worst_sites
from cia_cli.schema.documents.audit import AdversaryResult, BlindControl, Findings
from cia_cli.schema.documents.premises import Caveat, Fact
from cia_cli.schema.documents.recovery import ExtractionDocument
from cia_cli.schema.specs import MAY_USE, Spec
from cia_cli.sources.caveats import about_run, warnings_of
from cia_cli.sources.run_case import RunCase
from cia_cli.verdict.leaks import concluded
from cia_cli.verdict.limits import Limit
from cia_cli.verdict.premises import settled
from cia_cli.workflows.unknown import judge_unknown


def examine(
    case: RunCase,
    selection: Selection,
    limits: Sequence[Limit] = (),
    vouched: frozenset[Fact] = frozenset(),
    with_breakdowns: bool = True,
) -> Findings:
    """The `limits` tell the checks which rates and sites the premises have to cover."""
    attempts, columns = Attempts(case, selection, limits), sensitive_columns(case)
    # First, so that a fault in a user's metric shows before the long work.
    metrics, by_site = metrics_of(case), site_metrics(case)
    attempts.attempt_all()

    adversaries, assessments = [], []
    for name in track(MAY_USE, "Controls and breakdowns", len(MAY_USE), case.listener):
        reason = case.obstacle(name)
        if tested := [] if reason else assessments_of(name, case, attempts.outcomes):
            adversaries.append(adversary_result(tested, with_breakdowns, not selection.quick))
            assessments.append(tested[0])
        else:
            reason = reason or "no membership attack that it could use was run"
            adversaries.append(AdversaryResult(name=name, reason=reason))
    participant = next((a.case for a in assessments if a.name == "participant"), case).participant
    documents = attempts.documents(participant)
    documents += (chain for each in assessments if each.sources for chain in each.documents)
    documents += recoveries(case.as_participant(participant), columns, assessments)
    repeated = (each.extraction for each in documents if isinstance(each, ExtractionDocument))

    findings = Findings(
        adversaries=[with_property(adversary, documents) for adversary in adversaries],
        attacks=documents,
        skipped=attempts.skipped,
        not_applicable=attempts.not_applicable,
        train_accuracy=case.final.train_accuracy,
        test_accuracy=case.final.test_accuracy,
        quality=case.task.quality_name,
        metrics=metrics,
        site_metrics=by_site,
        worst_site_metrics=worst_sites(case, by_site),
        defences=case.defences,
        declared_defences=list(case.declared_defences),
        epsilon=bound_epsilon(case, assessments),
        extraction=next(repeated, None),
        rows=None if case.is_attached else len(case.dataset.records),
        rows_trained=int(case.truth.member.sum()),
        delta=delta_for(case),
        participant=participant,
        recorded=case.run.manifest.recording is not None,
        from_predictions="weights" not in case.offers,
        blind=blind_control(case),
        unknown=judge_unknown(case, assessments),
    )
    inspection = Inspection(case, findings, assessments, limits)
    ran = on_stored_rounds(case, (outcome.spec for outcome in attempts.outcomes))
    premises = settled(list(answers(inspection)), [a.name for a in inspection.tested], vouched)
    caveats = list(dict.fromkeys(_caveats(case, findings, ran)))
    return concluded(findings.model_copy(update={"premises": premises, "caveats": caveats}))


def _caveats(case: RunCase, findings: Findings, ran: Sequence[Spec]) -> Iterator[Caveat]:
    yield from about_run(case, ran)
    shared = warnings_of(case, ran)
    for document in findings.attacks:
        yield from (Caveat.of(document.attack, t) for t in document.warnings if t not in shared)
    yield from about_findings(case, findings)


def blind_control(case: RunCase) -> BlindControl | None:
    """A split that cia drew needs none, and nor does the standard one of a named data set."""
    own_test_part = case.truth.rows("calibrate").min() >= case.dataset.train_size
    if not (case.is_attached or (own_test_part and case.profile.data.source not in NAMES)):
        return None
    sides = (case.rows("evaluate", "calibrate", "fit", member=m) for m in (True, False))
    # One row of each person, or the control would learn to tell the people apart.
    firsts = map(case.one_of_each_unit, sides)
    return blind_control_of_records(*(case.without_model(case.dataset.records[r]) for r in firsts))
