"""How one attack's leak grows over the rounds."""

from collections.abc import Iterator
from contextlib import suppress

from cia_cli.base.arrays import Floats
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.progress import track
from cia_cli.kinds.audit.selection import Outcome
from cia_cli.kinds.base import scores_by_row
from cia_cli.kinds.membership import MembershipStage, membership_figures
from cia_cli.schema.documents.audit import RoundLeak
from cia_cli.sources.case import checkpoints
from cia_cli.sources.run_case import RunCase


def leak_by_round(case: RunCase, attack: Outcome, rate: float) -> Iterator[RoundLeak]:
    """The attack again, as if training had stopped earlier."""
    spec, needs_updates = attack.spec, attack.spec.view == "server"
    numbers = checkpoints([r.number for r in case.rounds if r.updates or not needs_updates])
    for number in track(numbers, f"{spec.name} by round", len(numbers), case.listener):
        with suppress(NotApplicableError):
            scores: Floats = attack.answer
            if number < case.run.last_round:
                scores = scores_by_row(case, spec, "evaluate", "calibrate", last_round=number)
            figures = membership_figures(*MembershipStage(spec, (rate,), None).judged(case, scores))
            yield RoundLeak(round=number, auc=figures.auc, tpr=figures.tpr)
