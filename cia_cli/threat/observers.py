"""What a participant's attack is handed, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from cia_cli.base.arrays import Flags, Floats
from cia_cli.base.runtime import Runtime, differentiable
from cia_cli.core.records import Records
from cia_cli.core.stream import Round, Update, held
from cia_cli.core.weights import Weights
from cia_cli.federation.batches import Pool
from cia_cli.federation.protocol import Federation
from cia_cli.models.architecture import build
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import TrainingOptions
from cia_cli.tasks.catalogue import task_of
from cia_cli.threat.adversary import FederatedAdversary
from cia_cli.threat.views import ParticipantRound, as_participant


@dataclass(frozen=True)
class Observation:
    """The round of that `number`, as a participant sees it. `name` is a tensor's."""

    number: int
    model: Weights
    """The global model at the round's start."""
    others: int
    """How many others took part."""
    _result: Weights
    _known: tuple[tuple[float, Weights, Weights | None], ...]
    """The parts of the change that are not the others': each a factor times a difference."""
    _roundings: float

    def change(self, name: str) -> torch.Tensor:
        """What the others did to the tensor of that `name`."""
        change = self._result[name] - self.model[name]
        for part in self._parts(name):
            change -= part
        return change

    def rounding(self, name: str) -> torch.Tensor:
        """For each entry of `change(name)`, about the most that rounding alone gives."""
        sizes = self.model[name].abs() + self._result[name].abs()
        for part in self._parts(name):
            sizes += part.abs() * (self.others + 2)
        return sizes * (self._roundings * torch.finfo(sizes.dtype).eps)

    def _parts(self, name: str) -> list[torch.Tensor]:
        return [factor * (a[name] - b[name] if b else a[name]) for factor, a, b in self._known]


def observe(
    round: ParticipantRound,
    rules: TrainingOptions,
    before: Weights | None = None,
    received: Callable[[Weights, Weights], Weights] = lambda start, model: model,
) -> Observation:
    """What a participant makes of one round: the change in the global model, less its own part.

    `before` is the start of the round before. Of `rules` it reads what the server announces.
    `received` is what the server makes of a model that it gets, such as by clipping.
    """
    start, own = round.start(), next(iter(round.updates), None)
    known: list[tuple[float, Weights, Weights | None]] = []
    if own and round.summed and own.stage == "before_defence":
        step = {name: each * -rules.learning_rate for name, each in own.load().items()}
        known.append((1, received({name: each * 0 for name, each in step.items()}, step), None))
    elif own and round.summed:
        known.append((-rules.learning_rate, own.load(), None))
    elif own:
        known.append((round.share, received(start, own.load()), start))
    if round.summed and before and rules.momentum:
        known.append((rules.momentum, start, before))
    # A step along a sum rounds once, and a mean once for each model. Most of those errors cancel,
    # and a bound for the worst case would hide small changes.
    roundings = 1 if round.summed else 0.75 + (round.others + len(round.participants)) / 16
    return Observation(round.number, start, round.others, round.result(), tuple(known), roundings)


class Observer(Protocol):
    def observe(self, observation: Observation) -> None:
        """Called for each round in which somebody else took part."""

    def conclude(self) -> Any:
        """The result so far. It is called several times, and observing goes on after it."""


@dataclass(frozen=True, eq=False)
class PropertyEvidence:
    """What a property attack concludes."""

    scores: Floats
    """For each round observed: the probability that the others' records had the property."""
    word_weights: Floats | None = None
    """For each row of the embedding: how strongly that word points to the property."""


@dataclass
class Clock:
    round: int = 1
    """The round that is being observed."""


@dataclass(frozen=True)
class ObserverContext(FederatedAdversary):
    """What a participant's attack is given before it observes the rounds."""

    tensors: tuple[str, ...]
    """The names of the tensors that are trained."""
    embedding: str | None
    """The name of the table of words, if the model has one."""
    _attack_seed: int
    padding: int | None = field(default=None, kw_only=True)
    """The row of that table that stands for no word, if the model names one."""
    _clock: Clock = field(default_factory=Clock, kw_only=True)
    _architecture: Architecture | None = field(default=None, kw_only=True)
    _runtime: Runtime = field(default_factory=Runtime.create, kw_only=True)

    def losses(self, network: nn.Module, records: Records) -> torch.Tensor:
        """Each of the `records`' loss under that `network`, with its graph."""
        task, batch = task_of(network), records.to(self._runtime.device)
        with differentiable(network):
            return task.losses(task.forward(network, batch), batch.labels)

    def network(self, weights: Weights) -> nn.Module:
        """The model with a copy of those `weights`, on the device, in evaluation mode."""
        assert self._architecture is not None
        return build(self._architecture, weights, self._runtime)


@dataclass(frozen=True, eq=False)
class PropertyContext(ObserverContext):
    """The attacker can play the others' parts with its own records, defences and all."""

    own_data: Records
    """What the attacker trains on. `own_has_property` marks each of them."""
    _pool: Pool
    _size: int
    _client: str
    _federation: Federation
    """Seeded with the attacker's seed, and without anyone's records."""
    _uses: "count[int]" = field(default_factory=count)

    @property
    def own_has_property(self) -> Flags:
        return self._pool.has_property

    def draw(self, with_property: bool) -> Records:
        """As many of its own records as a client trains on in a round, `with_property` or not."""
        rng = np.random.default_rng([self.seed("draws"), next(self._uses)])
        return self.own_data[self._pool.draw(self._size, with_property, rng)]

    def update(self, model: Weights, records: Records) -> Update:
        """What a client would send that trained the global `model` on those `records`."""
        (update,) = self._now.updates(model, next(self._uses), [(self._client, records)])
        return update

    def combine(self, model: Weights, updates: Sequence[Update]) -> Observation:
        """What the attacker would see if the others had sent those `updates` of the `model`."""
        number = next(self._uses)
        result = self._now.aggregate(model, number, updates)
        round = Round(number, held(model), held(result), ("",) * len(updates), tuple(updates))
        return observe(as_participant(round, None), self._now.recipe.options)

    @property
    def _now(self) -> Federation:
        """At the learning rate of the round that is being observed."""
        recipe = self._federation.recipe
        if recipe.options.schedule == "constant":
            return self._federation
        options = recipe.in_round(self._clock.round)
        return replace(self._federation, recipe=replace(recipe, options=options))
