"""What a participant makes of one round: the change in the global model, less its own part."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cia_cli.core.weights import Weights
from cia_cli.schema.profile import TrainingOptions
from cia_cli.threat.views import ParticipantRound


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
    """`before` is the start of the round before. Of `rules` it reads what the server announces.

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
