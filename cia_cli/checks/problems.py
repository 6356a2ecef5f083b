"""Runs the checks that apply. In a training of cia's own, only the data can be wrong."""

from collections.abc import Iterator, Sequence

from cia_cli.checks.copies import near_copies
from cia_cli.checks.marks import Marks
from cia_cli.checks.model import wrong_model
from cia_cli.checks.owners import misnamed_clients, mixed_up_clients
from cia_cli.checks.shortfall import unexplained_shortfall
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.schema.documents.audit import AdversaryResult, Problem
from cia_cli.sources.rounds.rounding import ROUNDED_AWAY
from cia_cli.sources.run_case import RunCase


def problems_of(
    case: RunCase, assessments: Sequence[Assessment], adversaries: Sequence[AdversaryResult]
) -> Iterator[Problem]:
    yield from case.problems
    if not case.has_model:
        return
    yield from near_copies(case)
    yield from misnamed_clients(case)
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
    shown = marks.borne_out(case)
    # Noise depends on a client's size and steps, so a smaller rehearsal cannot stand in for it.
    explained = case.problems or undeclared or "noisy" in shown
    if result.control.outcome == "found" and case.run.has_all_rounds and not explained:
        yield from unexplained_shortfall(widest, result, shown)
