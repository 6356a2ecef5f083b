"""Where one attack's leak lies: in which rounds, clients and classes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.progress import track
from cia_cli.kinds.audit.selection import Outcome
from cia_cli.kinds.scoring import scores_by_row
from cia_cli.schema.documents.audit import SMALLEST_GROUP, Breakdown, GroupLeak, RoundLeak
from cia_cli.sources.case import checkpoints
from cia_cli.sources.run_case import RunCase
from cia_cli.stats.intervals import auc, share
from cia_cli.stats.thresholds import Threshold


def break_down(case: RunCase, attack: Outcome, rate: float, by_round: bool) -> Breakdown:
    rows = case.rows("evaluate")
    scores, member = attack.answer[rows], case.truth.member[rows]
    threshold = Threshold.calibrated(attack.answer[case.rows("calibrate")], rate)

    def by(groups: Ints, names: Sequence[str]) -> list[GroupLeak]:
        return [
            GroupLeak(
                name=name,
                members=int(inside.sum()),
                tpr=threshold.measure(scores[inside], share),
                fpr=threshold.measure(scores[outside], share) if _enough(outside) else None,
            )
            for name, group in large_groups(groups, names, member)
            for inside, outside in [(group & member, group & ~member)]
        ]

    return Breakdown(
        fpr_target=rate,
        by_round=list(_by_round(case, attack, rate)) if by_round else [],
        by_client=by(*sites_of(case, rows)),
        by_class=by(case.dataset.label_groups[rows], case.dataset.group_names),
    )


def sites_of(case: RunCase, rows: Ints) -> tuple[Ints, Sequence[str]]:
    """By site where the non-members have one too, which gives each its false-positive rate."""
    sites = case.dataset.sites
    if sites is None or len(sites) <= rows.max():
        return case.truth.owner[rows], case.truth.clients
    names, places = np.unique(np.array(sites)[rows], return_inverse=True)
    return places, names.tolist()


def large_groups(
    groups: Ints, names: Sequence[str], member: Flags
) -> Iterator[tuple[str | None, Flags]]:
    small = np.zeros(len(groups), dtype=bool)
    for place, name in enumerate(names):
        if _enough((groups == place) & member):
            yield name, groups == place
        else:
            small |= groups == place
    if _enough(small & member):
        yield None, small


def _enough(records: Flags) -> bool:
    return bool(records.sum() >= SMALLEST_GROUP)


def _by_round(case: RunCase, attack: Outcome, rate: float) -> Iterator[RoundLeak]:
    """The attack again, as if training had stopped earlier."""
    needs_updates = attack.spec.view == "server"
    numbers = checkpoints([r.number for r in case.rounds if r.updates or not needs_updates])
    for number in track(numbers, f"{attack.spec.name} by round", len(numbers), case.listener):
        with suppress(NotApplicableError):
            scores: Floats = attack.answer
            if number < case.run.last_round:
                scores = scores_by_row(
                    case, attack.spec, "evaluate", "calibrate", last_round=number
                )
            members, others = (scores[case.rows("evaluate", member=m)] for m in (True, False))
            threshold = Threshold.calibrated(scores[case.rows("calibrate")], rate)
            yield RoundLeak(
                round=number, auc=auc(members, others), tpr=threshold.measure(members, share)
            )
