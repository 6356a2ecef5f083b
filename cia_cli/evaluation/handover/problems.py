"""Runs the checks that apply. A training of cia's own, on one table that it split, needs none."""

from collections.abc import Iterator, Sequence

from cia_cli.evaluation.audit.assessment import Assessment
from cia_cli.evaluation.handover.copies import near_copies
from cia_cli.evaluation.handover.marks import Marks
from cia_cli.evaluation.handover.model import wrong_model
from cia_cli.evaluation.handover.owners import mixed_up_clients
from cia_cli.evaluation.handover.rounding import ROUNDED_AWAY
from cia_cli.evaluation.handover.shortfall import unexplained_shortfall
from cia_cli.evaluation.run_case import RunCase
from cia_cli.schema.documents.audit import AdversaryResult, Problem


def problems_of(
    case: RunCase, assessments: Sequence[Assessment], adversaries: Sequence[AdversaryResult]
) -> Iterator[Problem]:
    yield from case.problems
    if not case.has_model:
        return
    if case.profile.records.members or case.dataset.train_size < len(case.dataset.records):
        yield from near_copies(case)
    if case.run.manifest.recording:
        yield from wrong_model(case)
    if not (case.profile.records.members and assessments and assessments[-1].name != "model"):
        return
    widest, marks = assessments[-1], Marks.of(case)
    # Rounding leaves the same marks as sparsification or quantisation.
    readable = case.run.manifest.recording and ROUNDED_AWAY not in case.problems
    undeclared = list(marks.undeclared(case)) if readable else []
    yield from undeclared
    if widest.sources:
        yield from mixed_up_clients(widest)
    result = next(each for each in adversaries if each.name == widest.name)
    explained = case.problems or undeclared or marks.bear_out(case)
    if result.control.outcome == "found" and case.run.has_all_rounds and not explained:
        yield from unexplained_shortfall(widest, result)
