"""The public facts of a training, which are all that a defence is told of it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from cia_cli.core.weights import Weights
from cia_cli.schema.profile import TrainingOptions


@dataclass(frozen=True)
class Workload:
    """All that one client does in a run: `epochs` over its `records`, `batch_size` at a time."""

    records: int
    batch_size: int
    epochs: int

    @property
    def batches(self) -> int:
        """How many make an epoch."""
        return math.ceil(self.records / self.batch_size)

    @property
    def steps(self) -> int:
        return self.batches * self.epochs


@dataclass(frozen=True)
class Outline:
    """The public facts of a training. It holds nothing of the records but their numbers."""

    training: TrainingOptions
    sizes: Mapping[str, int]
    """Each client's number of records."""
    schedule: Sequence[tuple[str, ...]]
    """The participants of each round."""
    by_batch: bool
    """Whether the protocol is `sgd`: a client sends one gradient, and the server sums them."""
    drawn: int | None = None
    """If a round has only so many of a client's records, each is used that much less."""
    start: Weights = field(default_factory=dict, repr=False)
    """The first values of the tensors that train."""
    pretrained: bool = False
    """Whether the model is one from a hub, which has learnt something already."""

    @cached_property
    def turns(self) -> Counter[str]:
        """The number of rounds that each client takes part in."""
        return Counter(client for participants in self.schedule for client in participants)

    @cached_property
    def workloads(self) -> dict[str, Workload]:
        """Those of the clients that take part."""
        found, batch = {}, self.training.batch_size
        for client in filter(self.turns.get, self.sizes):
            size, turns = self.sizes[client], self.turns[client]
            if self.by_batch:
                found[client] = Workload(size, batch, math.ceil(turns / math.ceil(size / batch)))
            else:
                seen = turns * self.training.local_epochs * (self.drawn or size)
                found[client] = Workload(self.drawn or size, batch, math.ceil(seen / size))
        return found

    @property
    def rate_factors(self) -> list[float]:
        """What the learning rate is multiplied by in each round."""
        rounds = len(self.schedule)
        return [rate_factor(self.training, number, rounds) for number in range(1, rounds + 1)]

    def shares(self, participants: Sequence[str]) -> dict[str, float]:
        """The weight of each of a round's `participants` in the server's mean."""
        counts = {c: 1 if self.by_batch else self.drawn or self.sizes[c] for c in participants}
        total = sum(counts.values())
        return {client: count / total for client, count in counts.items()}

    def with_training(self, changes: Mapping[str, object]) -> "Outline":
        """The same rounds, with those `changes` to the keys under `training`."""
        return replace(self, training=self.training.model_copy(update=changes))


def rate_factor(options: TrainingOptions, number: int, rounds: int) -> float:
    """For the round of that `number`, counting from 1."""
    if options.schedule == "constant":
        return 1
    return (1 + math.cos(math.pi * (number - 1) / rounds)) / 2
