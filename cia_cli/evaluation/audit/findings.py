"""From a run to its findings: the attacks, then each adversary in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cia_cli.base.progress import Partial, track
from cia_cli.data.caveats import copied
from cia_cli.evaluation.audit.assessment import (
    Assessment,
    attack_document,
    delta_for,
    rates_for,
    source_figures,
)
from cia_cli.evaluation.audit.breakdown import break_down
from cia_cli.evaluation.audit.selection import Battery, Choice, Scored, audit_specs
from cia_cli.evaluation.audit.unknown import judge_unknown
from cia_cli.evaluation.audit.warnings import doubts
from cia_cli.evaluation.blind import blind_control_of_records
from cia_cli.evaluation.case import Target
from cia_cli.evaluation.framing import framing
from cia_cli.evaluation.kinds.embedding import embedding_document
from cia_cli.evaluation.kinds.membership import MembershipStage
from cia_cli.evaluation.kinds.property import property_document
from cia_cli.models.layout import Layout
from cia_cli.schema.documents.attacks import SourceDocument
from cia_cli.schema.documents.audit import Adversary, AnyAttack, BlindControl, Findings, Verdict
from cia_cli.schema.documents.participant import PropertyDocument
from cia_cli.schema.specs import (
    MAY_USE,
    EmbeddingAttack,
    MembershipAttack,
    PropertyAttack,
    SourceAttack,
    Spec,
)

_WORST_FIRST: tuple[Verdict, ...] = ("leak", "no evidence", "not tested")


@dataclass
class _Results:
    membership: list[Scored[MembershipAttack]] = field(default_factory=list)
    sources: list[Scored[SourceAttack]] = field(default_factory=list)
    documents: list[AnyAttack] = field(default_factory=list)
    ran: list[Spec] = field(default_factory=list)


def examine(target: Target, choice: Choice, with_breakdowns: bool = True) -> Findings:
    battery, results, specs = Battery(target, choice), _Results(), audit_specs()
    for spec in track(specs, "Attacks", len(specs), target.listener):
        if documents := _attack(battery, spec, results):
            results.ran.append(spec)
            results.documents += documents
            target.listener(Partial(tuple(results.documents)))

    adversaries, assessments = [], []
    for name in MAY_USE:
        reason = target.obstacle(name)
        assessment = (
            None if reason else Assessment.of(name, target, results.membership, results.sources)
        )
        if assessment is None or not assessment.membership:
            reason = reason or "no membership attack that it could use was run"
            adversaries.append(Adversary(name=name, verdict="not tested", reason=reason))
            continue
        adversary = assessment.adversary()
        if with_breakdowns:
            breakdown = break_down(assessment.target, assessment.strongest, rates_for(target)[0])
            adversary = adversary.model_copy(update={"breakdown": breakdown})
        adversaries.append(adversary)
        assessments.append(assessment)
        if name == "server" and assessment.link:
            results.documents += assessment.documents
    properties = [each for each in results.documents if isinstance(each, PropertyDocument)]
    adversaries = [_with_properties(adversary, properties) for adversary in adversaries]

    findings = Findings(
        verdict=min((each.verdict for each in adversaries), key=_WORST_FIRST.index),
        adversaries=adversaries,
        attacks=results.documents,
        skipped=battery.skipped,
        not_applicable=battery.not_applicable,
        warnings=[],
        train_accuracy=target.final.train_accuracy,
        test_accuracy=target.final.test_accuracy,
        defences=list(target.run.manifest.defences),
        delta=delta_for(target),
        participant=target.participant,
        all_updates_stored=target.run.has_all_updates,
        all_rounds_stored=target.run.has_all_rounds,
        unfit_to_judge=target.unfit_to_judge,
        has_batch_norm=Layout.of(target.architecture).has_statistics,
        recorded=target.run.manifest.recording is not None,
        copied_share=float(copied(target.dataset, target.truth).mean()),
        blind=_blind_control(target),
        unknown=judge_unknown(target, assessments),
    )
    theirs = (warning for each in (*findings.embeddings, *properties) for warning in each.warnings)
    warnings = [*target.warnings(results.ran), *theirs, *doubts(target, findings)]
    return findings.model_copy(update={"warnings": list(dict.fromkeys(warnings))})


def _attack(
    battery: Battery, spec: MembershipAttack | SourceAttack | PropertyAttack, results: _Results
) -> list[AnyAttack]:
    target = battery.target
    if isinstance(spec, PropertyAttack):
        return battery.attempt(spec, lambda: [property_document(target, spec)]) or []
    if isinstance(spec, SourceAttack):
        if not (by_client := battery.run(spec)):
            return []
        results.sources.append(by_client)
        frame = framing(target, [spec], target.rows("evaluate", member=True))
        return [SourceDocument(**frame, sia=source_figures(target, by_client))]
    if not (scored := battery.run(spec)):
        return []
    results.membership.append(scored)
    target = target.facing(spec.view)
    if not isinstance(spec, EmbeddingAttack):
        return [attack_document(target, scored)]
    (verdicts,) = MembershipStage(spec, (None,), None).judged(target, scored.scores)
    return [attack_document(target, scored), embedding_document(target, spec, verdicts)]


def _with_properties(adversary: Adversary, documents: Sequence[PropertyDocument]) -> Adversary:
    aucs = {d.property.method: d.property.auc for d in documents if d.view == adversary.name}
    if not (found := {method: auc for method, auc in aucs.items() if auc}):
        return adversary
    shown_by = [
        *adversary.shown_by,
        *(f"property {m}" for m, auc in found.items() if auc.low > 0.5),
    ]
    return adversary.model_copy(
        update={
            "verdict": "leak" if shown_by else "no evidence",
            "shown_by": shown_by,
            "property_auc": max(found.values(), key=lambda auc: auc.high),
        }
    )


def _blind_control(target: Target) -> BlindControl | None:
    """A split that `cia` drew needs none."""
    if not target.profile.records.members:
        return None
    sides = (target.rows("evaluate", "calibrate", "fit", member=m) for m in (True, False))
    return blind_control_of_records(*(target.dataset.records[rows] for rows in sides))
