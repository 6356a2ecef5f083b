"""How long an audit will take. It goes by the attacks' traits, and by a few timed records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cia_cli.base.progress import roughly
from cia_cli.kinds.audit.effort import can_be_spared
from cia_cli.kinds.base import CANDIDATES
from cia_cli.schema.specs import MembershipAttack, SourceAttack, Spec
from cia_cli.signals.costs import Costs
from cia_cli.signals.survey import Survey
from cia_cli.sources.case import reads_change
from cia_cli.sources.published import ENOUGH_OWN
from cia_cli.sources.run_case import RunCase
from cia_cli.training.augmentation import possible_views

_WORTH_SAYING = 120
# The attacker's own records that go with the candidates, and all the records of a control.
_OWN_SCORED, _OWN_FOR_OUTPUTS, _REHEARSED = 2000, 10_000, 650
# What the attacks on gradients usually read: views, a share of the entries, and further metrics.
_VIEWS, _SHARE, _FURTHER_METRICS = 8, 0.9, 4
# An adapter's pass serves so many rounds, and a fine-tune's checkpoints share so many passes.
_ROUNDS_SERVED = _GRADIENT_POINTS = 3
# A step of training, with its optimiser, beside a pass that only reads gradients.
_STEP, _STEP_IF_ROUNDED = 1.2, 3


def estimate(case: RunCase, specs: Sequence[Spec]) -> str | None:
    """None where the wait is short. A record that does not fit the memory is refused here."""
    case.runtime.require_room()
    possible = [s for s in specs if case.obstacle(s.view) is None and _applies(s, case)]
    if "weights" not in case.offers or not any(map(_takes_gradients, possible)):
        return None
    model, records = case.rounds[-1].result(), case.records("evaluate", "fit")
    work = _Work(
        case, possible, Costs.timed(case.scorer, model, records), case.scorer.survey(model, records)
    )
    is_plain = case.recipe.declared and not case.recipe.defences.uses
    first = work.on_outputs() + work.on_change() + work.on_rounds(1)
    further, shadows = work.on_rounds(1 + _FURTHER_METRICS) - work.on_rounds(1), work.shadows()
    attacks = first if is_plain else first + further
    if first + further + shadows < _WORTH_SAYING:
        return None
    words = f"Estimated time: about {roughly(attacks)} for the attacks, less where they are cached"
    words += f", or {roughly(first + further)} if they find little" * (
        is_plain and further > first / 2
    )
    if shadows:
        spared = any(can_be_spared(spec, case) for spec in possible)
        words += f". Shadow models take up to {roughly(shadows)} more"
        words += ", unless the verdict is settled without them" * spared
    is_quick = all(spec.cost == "low" for spec in specs)
    return f"{words}." if is_quick else f"{words}. --quick takes less."


def _applies(spec: Spec, case: RunCase) -> bool:
    if isinstance(spec, MembershipAttack):
        return spec.reads in case.offers and (not spec.labels or case.task.form.suits(spec.labels))
    return isinstance(spec, SourceAttack) and case.truth.owners_known


def _takes_gradients(spec: Spec) -> bool:
    """Or trains, which needs as much memory."""
    reads_weights = isinstance(spec, MembershipAttack) and spec.reads != "outputs"
    return spec.view != "model" or reads_weights or "training_recipe" in spec.granted


@dataclass(frozen=True)
class _Work:
    """Each method gives seconds."""

    case: RunCase
    specs: Sequence[Spec]
    costs: Costs
    survey: Survey

    @property
    def candidates(self) -> int:
        return len(self.case.truth.rows(*CANDIDATES))

    def own(self, most: int) -> int:
        return min(len(self.case.truth.rows("fit")), most)

    def on_outputs(self) -> float:
        case, costs = self.case, self.costs
        # The model's outputs on the user's own records were taken when the case was opened.
        forward = (0 if case.is_attached else self.candidates) + self.own(_OWN_FOR_OUTPUTS)
        forward += self.candidates * case.task.form.generates
        sources = {spec.name for spec in self.specs if spec.kind == "source"}
        alone = sources - {s.name for s in self.specs if s.kind != "source" and s.view != "model"}
        forward += len(alone) * len(case.truth.clients) * self.candidates
        reading = (s for s in self.specs if getattr(s, "reads", None) == "weights")
        gradients = sum(self.candidates for spec in reading if not can_be_spared(spec, case))
        return forward * costs.forward + gradients * costs.gradient

    def on_change(self) -> float:
        if not any(map(reads_change, self.specs)):
            return 0
        case, costs, rounds = self.case, self.costs, max(len(self.case.checkpoints), 1)
        tensors, metrics = self.survey.largest(1), 1 if case.architecture.has_adapter else 2
        guessed = not case.recipe.declared and len(case.architecture.input_shape) == 3
        views, points = self._views(_VIEWS) or (2 if guessed else 1), min(rounds, _GRADIENT_POINTS)
        scored = views * (points * self.candidates + _REHEARSED)
        each = costs.gradient + costs.match(tensors, math.ceil(rounds / points), metrics)
        own = self.own(ENOUGH_OWN if case.architecture.has_adapter else _REHEARSED)
        fits = (points + 1) * costs.fit(tensors, 1, metrics)
        return scored * each + points * own * costs.gradient + fits

    def on_rounds(self, metrics: int) -> float:
        case, costs = self.case, self.costs
        views = self._views(self.survey.affordable_views) or 1
        attacks = [s for s in self.specs if s.view != "model" and s.kind == "membership"]
        if not attacks:
            return 0
        records, rounds = self.candidates + self.own(_OWN_SCORED), len(case.rounds)
        points = math.ceil(rounds / _ROUNDS_SERVED) if case.scorer.is_adapted else rounds
        # Where the first metric finds little, the gradients are taken again, halfway.
        points *= 1 + (metrics > 1 and views == 1 and not case.scorer.is_adapted)
        total = (points * records + _REHEARSED) * views * costs.gradient
        clients = math.ceil(sum(len(round.updates) for round in case.rounds) / rounds)
        if any(spec.cost == "high" for spec in attacks):
            total += rounds * records * costs.match(self.survey.matrices, clients, 0)
        tensors = self.survey.largest(_SHARE)
        for spec in (spec for spec in attacks if spec.cost != "high"):
            updates = {"server": clients, "participant": 2}.get(spec.view, 1)
            matched = records * costs.match(tensors, updates, 1) * (views + metrics - 1)
            fitted = costs.fit(tensors, updates, metrics)
            total += len(case.cases_for(spec)) * rounds * (matched + fitted) + fitted
        return total

    def shadows(self) -> float:
        spec = next((spec for spec in self.specs if "training_recipe" in spec.granted), None)
        if not (trainer := spec and self.case.grants(spec).shadows):
            return 0
        step = self.costs.gradient * (_STEP_IF_ROUNDED if self.survey.is_rounded else _STEP)
        training = len(trainer.lacking()) * trainer.size * trainer.imitation.epochs * step
        scored = trainer.count * (self.candidates + self.own(_OWN_FOR_OUTPUTS))
        return training / self.case.runtime.workers + scored * self.costs.forward

    def _views(self, most: int) -> int:
        augment = self.case.recipe.options.augment
        return min(len(possible_views(augment, self.case.dataset.records[:1], most)), most)
