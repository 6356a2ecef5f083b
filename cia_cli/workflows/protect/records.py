"""The records that a trial is judged on. The confirmation is judged on the others.

An audit fits its attacks on some records and scores them on others. A trial exchanges the two.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_rng
from cia_cli.checks import copies, independence, likeness
from cia_cli.checks.base import Inspection
from cia_cli.core.truth import Role, Truth
from cia_cli.data.split import Shares, roles, shuffled
from cia_cli.schema.documents.audit import Findings
from cia_cli.schema.documents.premises import Fact
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.run_case import RunCase
from cia_cli.verdict.limits import Limit
from cia_cli.verdict.premises import settled
from cia_cli.workflows.findings import blind_control

CaseT = TypeVar("CaseT", bound=TrainingCase)

_OF_RECORDS = (
    *(likeness.alike_without_the_model, likeness.alike_in_sites),
    *(copies.exact_copies, copies.near_copies, independence.people_kept_together),
)
_SCORED: tuple[Role, ...] = ("evaluate", "calibrate", "select")
_NON_MEMBERS: Shares = {"calibrate": 0.8, "evaluate": 0.2}
# Four fifths of these non-members set a false-positive rate of 1%.
_FEWEST = {True: 30, False: 130}
_MOST_MEMBERS, _MOST_FOR_QUALITY = 1000, 3000
# Beyond this many non-members for each member, a distance hardly gets more exact. With fewer than
# the second number, the threshold's interval has no upper end.
_FOR_EACH_MEMBER, _FEWEST_ATTACKED = 2, 465


def require_enough(case: TrainingCase) -> None:
    for member, fewest in _FEWEST.items():
        if (have := len(case.truth.rows("fit", member=member))) < fewest:
            side = "members" if member else "non-members"
            remedy = "Train with a higher split.members, or on more data."
            if case.is_attached:
                remedy = f"Give at least {fewest / max(have, 1):.1f} times as many {side}."
            elif not member:
                remedy = "Train with a lower split.members, or on more data."
            raise InputError(
                f"The search needs {fewest} {side} of its own, besides those on which its choice "
                f"is confirmed, and has {have}.",
                remedy,
            )


def require_sound(case: RunCase, limits: Sequence[Limit], vouched: frozenset[Fact]) -> None:
    """Refuses records on which no confirmation could pass, whatever the training."""
    if all(each.field == "epsilon" for each in limits):
        return
    fit = case.final.model_dump(include={"train_accuracy", "test_accuracy"})
    unattacked: dict[str, Any] = {"adversaries": [], "attacks": [], "skipped": [], "defences": []}
    findings = Findings(**fit, **unattacked, delta=0, participant="", blind=blind_control(case))
    inspection = Inspection(case, findings, [], limits)
    answers = [answer for check in _OF_RECORDS for answer in check(inspection)]
    for each in settled(answers, ["model"], vouched):
        if each.name in ("non-members", "independence") and not each.holds:
            raise InputError(
                f"No training could pass on these records, since {each.cause}.", each.remedy or ""
            )


def for_quality(case: CaseT, dealt: Truth) -> CaseT:
    """`dealt` has the roles as the split gave them, before any attack took more records."""
    return _exchanged(case, dealt, _MOST_FOR_QUALITY)


def for_attacks(case: CaseT, dealt: Truth) -> CaseT:
    return _exchanged(case, dealt, _attacked(dealt)[1])


def distance_error(case: TrainingCase) -> float:
    return math.sqrt(sum(1 / max(count, 1) for count in _attacked(case.truth)))


def _attacked(dealt: Truth) -> tuple[int, int]:
    """How many members and non-members a trial's attacks are judged on."""
    members = min(len(dealt.rows("fit", member=True)), _MOST_MEMBERS)
    wanted = max(_FOR_EACH_MEMBER * members, _FEWEST_ATTACKED)
    return members, min(len(dealt.rows("fit", member=False)), wanted)


def _exchanged(case: CaseT, dealt: Truth, non_members: int) -> CaseT:
    dataset, rng = case.dataset, derive_rng(case.profile.seed, "search")

    def some(*names: Role, member: bool, most: int) -> Ints:
        return shuffled(dataset, dealt.rows(*names, member=member), rng)[:most]

    pools: list[tuple[Ints, Shares]] = [
        (some("fit", member=True, most=_MOST_MEMBERS), {"evaluate": 1}),
        (some("fit", member=False, most=non_members), _NON_MEMBERS),
    ]
    for member in (True, False):
        # The attacks get as many records to fit on as they have in the confirmation.
        most = len(case.truth.rows("fit", member=member))
        pools.append((some(*_SCORED, member=member, most=most), {"fit": 1}))
    role = np.asarray(roles(dataset, pools))
    return replace(case, truth=replace(case.truth, role=role))
