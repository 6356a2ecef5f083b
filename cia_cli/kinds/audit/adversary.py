"""One adversary's figures. It is judged elsewhere, once its premises are known."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from cia_cli.base.errors import NotApplicableError
from cia_cli.base.progress import track
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.audit.control import control_of_model, control_of_rounds
from cia_cli.kinds.audit.selection import Outcome
from cia_cli.kinds.audit.worst_off import exposures, person_leak, small_sites, worst
from cia_cli.kinds.base import scores_by_row
from cia_cli.kinds.membership import MembershipStage, membership_figures, rates_for
from cia_cli.schema.documents.audit import AdversaryResult, AnyAttack, Breakdown, RoundLeak
from cia_cli.schema.documents.participant import PropertyDocument
from cia_cli.schema.specs import MAY_USE, ViewName
from cia_cli.sources.case import checkpoints, reads_change
from cia_cli.sources.run_case import RunCase


def assessments_of(name: ViewName, case: RunCase, outcomes: Sequence[Outcome]) -> list[Assessment]:
    """One for each client that is tried as the participant, and else just one.

    The one that finds most comes first. There is none if no membership attack ran.
    """
    clients = case.participants if name == "participant" else [case.participant]
    every = (Assessment.of(name, case.as_participant(client), outcomes) for client in clients)
    tested = [each for each in every if each.membership]
    return sorted(tested, key=lambda each: -max(trial.found for trial in each.trials.values()))


def adversary_result(
    assessments: Sequence[Assessment], with_breakdown: bool, by_round: bool
) -> AdversaryResult:
    """Its figures, with its positive control."""
    first, result = assessments[0], adversary_figures(assessments)
    case, strongest, rate = first.case, first.strongest, rates_for(first.case)[0]
    # For these, each earlier global model would take a long pass of its own.
    is_dear = case.task.form.generates or reads_change(strongest.spec)
    by_round &= with_breakdown and not (is_dear and strongest.spec.view == "model")
    rounds = list(_leak_by_round(case, strongest, rate)) if by_round else []
    classes = exposures(assessments, is_site=False)
    by = Breakdown(fpr_target=rate, by_round=rounds, by_client=result.sites, by_class=classes)
    control = control_of_model(first) if first.name == "model" else control_of_rounds(first)
    more = {"breakdown": by if with_breakdown else None, "worst_class": worst(classes)}
    return result.model_copy(update=more | {"control": control})


def adversary_figures(assessments: Sequence[Assessment]) -> AdversaryResult:
    """Those that need no further attack."""
    first, *others = assessments
    name, case, strongest = first.name, first.case, first.strongest
    theirs = (trial for each in others for trial in each.trials.values() if trial.participant)
    sites = exposures(assessments, is_site=True)
    own = (each.spec for each in first.membership if each.spec.view == name)
    shares = [case.coverage.get((spec.kind, spec.name)) for spec in own]
    return AdversaryResult(
        name=name,
        counts=first.documents[0].counts,
        strongest=first.trials[strongest],
        tried=[*first.trials.values(), *theirs],
        participants=[each.case.participant for each in assessments if name == "participant"],
        source=first.source_figures[first.best_source] if first.best_source else "not tested",
        sources_tried=list(first.source_figures.values()),
        coverage=max(filter(None, shares), default=None),
        sites=sites,
        small_sites=small_sites(assessments, sites),
        worst_site=worst(sites),
        person=person_leak(case, strongest.answer),
    )


def with_property(adversary: AdversaryResult, documents: Sequence[AnyAttack]) -> AdversaryResult:
    usable = [each for each in documents if each.view in MAY_USE[adversary.name]]
    aucs = [d.property.auc for d in usable if isinstance(d, PropertyDocument) and d.property.auc]
    highest = max(aucs, key=lambda auc: auc.high, default=None)
    return adversary.model_copy(update={"property_auc": highest})


def _leak_by_round(case: RunCase, attack: Outcome, rate: float) -> Iterator[RoundLeak]:
    """The attack again, as if training had stopped earlier."""
    spec, needs_updates = attack.spec, attack.spec.view == "server"
    numbers = checkpoints([r.number for r in case.rounds if r.updates or not needs_updates])
    for number in track(numbers, f"{spec.name} by round", len(numbers), case.listener):
        with suppress(NotApplicableError):
            scores = attack.answer
            if number < case.run.last_round:
                scores = scores_by_row(case, spec, "evaluate", "calibrate", last_round=number)
            figures = membership_figures(*MembershipStage(spec, (rate,), None).judged(case, scores))
            yield RoundLeak(round=number, auc=figures.auc, tpr=figures.tpr)
