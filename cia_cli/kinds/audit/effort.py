"""How long an audit will take, and `--quick`, which makes it short."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from cia_cli.base.progress import roughly
from cia_cli.core.truth import Role
from cia_cli.kinds.base import CANDIDATES
from cia_cli.models.architecture import build, skeleton
from cia_cli.schema.documents.attacks import MembershipDocument
from cia_cli.schema.documents.audit import AnyAttack
from cia_cli.schema.documents.premises import Caveat
from cia_cli.schema.specs import MAY_USE, MembershipAttack, SourceAttack, Spec
from cia_cli.sources.case import reads_change
from cia_cli.sources.published import ENOUGH_NON_MEMBERS, ENOUGH_OWN
from cia_cli.sources.run_case import RunCase
from cia_cli.training.trainer import batch_loss
from cia_cli.verdict.limits import Limit

_SAMPLE: dict[tuple[Role, bool], int] = {
    ("evaluate", True): 400,
    ("evaluate", False): 400,
    ("calibrate", False): 500,
    ("select", True): 100,
    ("select", False): 100,
}
_TIMED_RECORDS, _WORTH_SAYING = 32, 120
# In steps of training on one record: a forward pass, and matching its gradient with updates.
_FORWARD, _MATCHING = 0.3, 1.5
# In such matchings: an attack under augmentation, and where its first metric finds little.
_VIEWS, _FURTHER_METRICS = 8, 3
# In steps again: the attacks on a fine-tune, which take more with checkpoints, up to a point.
_CHANGE, _GRADIENT_POINTS = 1, 3
_OWN_RECORDS_SCORED, _OWN_IF_QUICK = 2000, 1200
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
    return case.task.form.generates and _is_dear_and_unasked(spec, case)


def turn(spec: Spec) -> int:
    """When an attack runs in an audit.

    The dear ones on the rounds read all of each gradient, and keep the part that the cheap ones
    need. The dear ones on the final model come last, since they may be needless by then.
    """
    if spec.cost != "high" or not isinstance(spec, MembershipAttack | SourceAttack):
        return 1
    return 2 if spec.view == "model" else 0


def can_be_spared(spec: Spec, case: RunCase) -> bool:
    """Whether it is a dear attack on a final model whose training is long."""
    if not (spec.view == "model" and "weights" in case.offers and _is_dear_and_unasked(spec, case)):
        return False
    entries = sum(each.numel() for each in skeleton(case.architecture).parameters())
    return entries * int(case.truth.member.sum()) > _LONG_TRAINING


def settles(found: Sequence[AnyAttack], limits: Sequence[Limit]) -> bool:
    """Whether the final model alone leaks with high severity, and every limit is surely passed.

    An attack on the final model, which every adversary has, can then change no verdict.
    """

    def is_above(limit: Limit, attack: MembershipDocument) -> bool:
        tprs = {point.fpr_target: point.mia.tpr for point in attack.points}
        figure = {"auc": attack.mia.auc, "tpr": tprs.get(limit.rate)}.get(limit.field)
        usable = attack.view in MAY_USE.get(limit.adversary, ("model",))
        return usable and figure is not None and figure.low > limit.value

    attacks = [each for each in found if isinstance(each, MembershipDocument)]
    every = Limit.named("model.tpr", _HIGH), *limits
    return all(any(is_above(limit, attack) for attack in attacks) for limit in every)


def _is_dear_and_unasked(spec: Spec, case: RunCase) -> bool:
    asked_for = "training_recipe" in spec.granted and case.profile.shadows.count is not None
    return spec.cost == "high" and not asked_for


def estimate(case: RunCase, specs: Sequence[Spec]) -> str | None:
    """From a timed step of training. None where the wait is short."""
    if "weights" not in case.offers:
        return None
    possible = [spec for spec in specs if case.obstacle(spec.view) is None]
    matching = (s for s in possible if s.view != "model" and s.kind == "membership")
    on_rounds = sum(len(case.cases_for(spec)) for spec in matching)
    scored = len(case.rows(*CANDIDATES)) + min(len(case.rows("fit")), _OWN_RECORDS_SCORED)
    step = _seconds_a_record(case)
    # An adapter's gradients are taken once for all attacks, and matching them costs little.
    passes = min(on_rounds, 1) if case.architecture.has_adapter else _matching(case) * on_rounds
    attacks = step * scored * passes * len(case.rounds)
    if "change" in case.offers and any(map(reads_change, possible)):
        attacks += step * scored * _CHANGE * min(max(len(case.checkpoints), 1), _GRADIENT_POINTS)
    shadows = 0.0
    for spec in [spec for spec in possible if "training_recipe" in spec.granted][:1]:
        if trainer := case.grants(spec).shadows:
            training = len(trainer.lacking()) * trainer.size * trainer.imitation.epochs
            shadows = step * (training + trainer.count * scored * _FORWARD)
    if attacks + shadows < _WORTH_SAYING:
        return None
    words = f"Estimated time: about {roughly(attacks)} for the attacks, less where they are cached"
    words += f", and up to {roughly(shadows)} for shadow models" if shadows else ""
    words += " if those find little" if shadows and "change" in case.offers else ""
    return f"{words}. --quick takes much less."


def _matching(case: RunCase) -> float:
    recipe = case.recipe
    passes = 1 if recipe.options.augment == "none" else _VIEWS
    is_plain = recipe.declared and not recipe.defences.uses
    return _MATCHING * (passes + (0 if is_plain else _FURTHER_METRICS))


def _seconds_a_record(case: RunCase) -> float:
    network = build(case.architecture, case.rounds[-1].result(), case.runtime).train()
    rows, seconds = case.rows("evaluate")[:_TIMED_RECORDS], []
    batch = case.dataset.records[rows].to(case.runtime.device)
    # The first step also allocates memory and picks kernels.
    for _ in range(2):
        started = time.perf_counter()
        with case.runtime.seeded(0), torch.enable_grad():
            batch_loss(network, batch).backward()
        next(network.parameters()).sum().item()  # Waits for the device.
        seconds.append(time.perf_counter() - started)
    return min(seconds) / len(batch)
