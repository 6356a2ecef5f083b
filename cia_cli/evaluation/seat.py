"""The attacking participant's place in a federation, from which its attacks are set up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from cia_cli.base.arrays import Ints
from cia_cli.base.errors import NotApplicableError
from cia_cli.base.hashing import derive_seed
from cia_cli.core.records import Records
from cia_cli.core.truth import Truth
from cia_cli.core.weights import Weights
from cia_cli.data.dataset import Dataset
from cia_cli.federation.plan import Plan
from cia_cli.federation.scenario import ATTACKER
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import Profile, TrainingOptions, options_for
from cia_cli.schema.specs import EmbeddingAttack, PropertyAttack
from cia_cli.threat.observers import Observer, ObserverContext, PropertyContext

Listening = EmbeddingAttack | PropertyAttack

_CHECKPOINTS = 6
_LONGEST_WARM_UP = 100


@dataclass(frozen=True)
class Seat:
    client: str
    profile: Profile
    dataset: Dataset
    truth: Truth
    architecture: Architecture
    stored: Sequence[int]
    """The numbers of the run's stored rounds."""
    plan: Callable[[], Plan] | None

    @classmethod
    def in_plan(cls, plan: Plan) -> "Seat":
        first = plan.schedule[min(plan.kept) - 1][0]
        first = plan.scenario.clients[ATTACKER] if plan.scenario else first
        client, stored = plan.profile.attack.participant or first, list(plan.kept)
        return cls(
            client, plan.profile, plan.dataset, plan.truth, plan.architecture, stored, lambda: plan
        )

    @property
    def candidates(self) -> Ints:
        rows = self.truth.rows("evaluate", "calibrate", "select", "unknown")
        return self.dataset.in_content_order(rows)

    @property
    def checkpoints(self) -> list[int]:
        return checkpoints(self.stored)

    @property
    def rules(self) -> TrainingOptions:
        """A recording does not say whether its server has momentum, so that has to be given."""
        options = self.profile.training
        unsaid = self.plan is None and options.momentum == TrainingOptions().momentum
        return options.model_copy(update={"momentum": 0.0}) if unsaid else options

    def received(self, start: Weights, model: Weights) -> Weights:
        """The attacker knows the defences, and so what the server does to its own update."""
        if self.plan is None or not self.plan().defences.act_on_received:
            return model
        return self.plan().defences.receive(start, model, self._layout.trained)

    def warm_up(self, spec: Listening) -> int:
        """The rounds at the start that the attack passes over, as gradients are noise there."""
        if isinstance(spec, EmbeddingAttack):
            return 0
        given = self.profile.attack.warm_up
        return min(_LONGEST_WARM_UP, self.stored[-1] // 5) if given is None else given

    def require(self, spec: Listening) -> None:
        if isinstance(spec, EmbeddingAttack):
            self._require_words()
        else:
            self._require_property(spec)

    def observer(self, spec: Listening) -> Observer:
        self.require(spec)
        layout, options = self._layout, options_for(spec, self.profile)
        shared = layout.trained, layout.embedding, self.profile.attack.seed
        start: Callable[..., Observer] = spec.load()
        if isinstance(spec, EmbeddingAttack):
            candidates = self.dataset.records[self.candidates]
            return start(ObserverContext(*shared), candidates, options)
        assert self.plan is not None
        plan = self.plan()
        assert plan.scenario is not None
        rehearsal = replace(
            plan.federation(),
            records=_nobodys,
            schedule=(),
            seed=derive_seed(self.profile.attack.seed, "rehearsal"),
            attackers={},
        )
        own, pool = plan.dataset.records[plan.holdings[self.client]], plan.scenario.pool(ATTACKER)
        context = PropertyContext(*shared, own, pool, plan.scenario.size, self.client, rehearsal)
        return start(context, options)

    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(self.architecture)

    def _require_words(self) -> None:
        if self._layout.embedding is None:
            raise NotApplicableError(
                f"The model {self.architecture.name} has no embedding that is trained.",
                "This attack is for text: name its column with --input, and use --model gru.",
            )
        if self.dataset.records.stored.dtype != torch.int64:
            raise NotApplicableError(
                "The records are not the numbers of words, so the embedding's rows are not theirs.",
                "Give text, or a --preprocess that turns it into the embedding's row numbers.",
            )

    def _require_property(self, spec: PropertyAttack) -> None:
        scenario = self.plan().scenario if self.plan and self.profile.data.property else None
        if scenario is None:
            raise NotApplicableError(
                "The run was not trained with a property.",
                "Train one with `cia attack property --property COLUMN`, without --run.",
            )
        if self.client != scenario.clients[ATTACKER]:
            raise NotApplicableError(
                f"Client {self.client} holds no records with the property to learn from.",
                "Leave out attack.participant.",
            )
        first, last = self.warm_up(spec) + 1, self.stored[-1]
        if first > last:
            raise NotApplicableError(
                f"The warm-up takes all {last:,} rounds.", "Lower attack.warm_up."
            )
        stretches = self.profile.scenario.present
        if stretches and not any(a <= last and b >= first for a, b in stretches):
            raise NotApplicableError(
                f"The property is in none of the rounds that are scored, {first} to {last}.",
                "Change --present, --rounds or attack.warm_up.",
            )


def checkpoints(numbers: Sequence[int]) -> list[int]:
    """A few of those rounds, evenly spaced, with the last."""
    places = np.unique(np.linspace(0, len(numbers) - 1, _CHECKPOINTS).round().astype(int))
    return [numbers[place] for place in places]


def _nobodys(number: int, client: str) -> Records:
    raise AssertionError("A rehearsal is given its records.")
