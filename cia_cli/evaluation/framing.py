"""The keys that say what an attack's figures are figures of."""

from collections.abc import Sequence
from typing import Any, get_args

from cia_cli.base.arrays import Ints
from cia_cli.evaluation.case import Target
from cia_cli.schema.documents.attacks import Counts
from cia_cli.schema.specs import Spec, ViewName


def framing(
    target: Target,
    specs: Sequence[Spec],
    evaluated: Ints,
    fpr_target: float | None = None,
    prior: float | None = None,
) -> dict[str, Any]:
    """The fields of `AttackDocument`."""
    member = target.truth.member[evaluated]
    views = get_args(ViewName)
    return {
        "run": str(target.run.folder),
        "view": max((spec.view for spec in specs), key=views.index, default=views[0]),
        "plugins": [target.describe(spec) for spec in specs],
        "counts": Counts(
            members=int(member.sum()),
            non_members=int((~member).sum()),
            calibration=0 if member.all() else len(target.truth.rows("calibrate")),
            clients=len(target.truth.clients),
        ),
        "fpr_target": fpr_target,
        "member_share": prior or float(member.mean()),
        "evaluated_member_share": float(member.mean()),
        "warnings": list(target.warnings(specs)),
    }
