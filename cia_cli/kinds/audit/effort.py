"""What an audit spends its time on: which attacks are worth it, their order, and `--quick`."""

from collections.abc import Sequence
from dataclasses import replace

from cia_cli.core.truth import Role
from cia_cli.models.architecture import skeleton
from cia_cli.schema.documents.attacks import MembershipDocument
from cia_cli.schema.documents.audit import AnyAttack
from cia_cli.schema.documents.defences import claim_of
from cia_cli.schema.documents.premises import Caveat
from cia_cli.schema.specs import MAY_USE, MembershipAttack, SourceAttack, Spec
from cia_cli.sources.published import ENOUGH_NON_MEMBERS, ENOUGH_OWN
from cia_cli.sources.run_case import RunCase
from cia_cli.verdict.limits import Limit

_SAMPLE: dict[tuple[Role, bool], int] = {
    ("evaluate", True): 400,
    ("evaluate", False): 400,
    ("calibrate", False): 500,
    ("select", True): 100,
    ("select", False): 100,
}
_OWN_IF_QUICK = 1200
_FIRST, _BETWEEN, _LAST = range(3)
_HIGH, _NEARLY_ENOUGH = 0.1, 0.9
# Parameters times members. Below it, shadows take a few minutes, and their figures are worth it.
_LONG_TRAINING = 10**9


def sampled(case: RunCase) -> RunCase:
    """Content order has nothing to do with membership, so its first records are a fair sample."""
    role = case.truth.role.copy()
    for (name, member), most in _SAMPLE.items():
        role[case.rows(name, member=member)[most:]] = "unused"
    if case.is_finished and "change" in case.offers:
        role[case.rows("fit", member=False)[_OWN_IF_QUICK:]] = "unused"
    caveat = Caveat.of(
        "quick",
        "This is a quick audit: a few attacks on a sample of the records. The intervals are wider "
        "than they need be, and another attack may find more.",
    )
    return replace(case, truth=replace(case.truth, role=role), caveats=[*case.caveats, caveat])


def for_more_own(case: RunCase) -> str | None:
    """How to give the attack on a change the own records that it could use. None if it has them."""
    if len(case.truth.rows("fit", member=False)) >= _NEARLY_ENOUGH * ENOUGH_OWN:
        return None
    if any(each.code == "quick" for each in case.caveats) and case.truth.rows("unused").size:
        return "Audit without --quick, which takes a sample."
    if case.is_attached:
        return f"Give about {ENOUGH_NON_MEMBERS:,} non-members."
    return "Give more data, or lower split.members."


def is_too_dear(spec: Spec, case: RunCase) -> bool:
    """A language model's base is a reference for free, while a shadow costs a whole training."""
    asked_for = "training_recipe" in spec.granted and case.profile.shadows.count is not None
    return case.task.form.generates and spec.cost == "high" and not asked_for


def turn(spec: Spec) -> int:
    """When an attack runs in an audit.

    The dear ones on the rounds read all of each gradient, and keep the part that the cheap ones
    need. The dear ones on the final model come last, since they may be needless by then.
    """
    if spec.cost != "high" or not isinstance(spec, MembershipAttack | SourceAttack):
        return _BETWEEN
    return _LAST if spec.view == "model" else _FIRST


def can_be_spared(spec: Spec, case: RunCase) -> bool:
    """Whether it is a dear attack on a final model whose training is long."""
    if not (turn(spec) == _LAST and "weights" in case.offers):
        return False
    if claim_of(case.defences, case.declared_defences):
        return False  # A stronger attack might refute that epsilon.
    entries = sum(each.numel() for each in skeleton(case.architecture).parameters())
    return entries * int(case.truth.member.sum()) > _LONG_TRAINING


def settles(found: Sequence[AnyAttack], limits: Sequence[Limit]) -> bool:
    """Whether the final model alone leaks with high severity, and every limit is surely passed.

    An attack on the final model, which every adversary has, can then change no verdict.
    """

    def is_above(limit: Limit, attack: MembershipDocument) -> bool:
        tprs = {point.fpr_target: point.mia.tpr for point in attack.points}
        figure = {"auc": attack.mia.auc, "tpr": tprs.get(limit.rate)}.get(limit.field)
        usable = any(
            name == limit.adversary and attack.view in its for name, its in MAY_USE.items()
        )
        return usable and figure is not None and figure.low > limit.value

    attacks = [each for each in found if isinstance(each, MembershipDocument)]
    every = Limit.named("model.tpr", _HIGH), *limits
    return all(any(is_above(limit, attack) for attack in attacks) for limit in every)
