"""Which rows of the data set a client trains on in each round."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.hashing import derive_noise_seed, derive_rng
from cia_cli.base.runtime import Runtime
from cia_cli.federation.protocol import Schedule
from cia_cli.training.recipe import Recipe

Draw = Callable[[int, str], Ints]


@dataclass(frozen=True)
class OneBatchEach:
    """Under synchronised SGD, a client goes through its records epoch by epoch."""

    holdings: Mapping[str, Ints]
    schedule: Schedule
    recipe: Recipe
    seed: int
    runtime: Runtime
    secret: bytes | None = field(default=None, repr=False)
    """What the learners draw their batches from. None: they draw from `seed`."""
    _epochs: dict[str, tuple[int, list[Ints]]] = field(default_factory=dict, init=False)

    def __call__(self, number: int, client: str) -> Ints:
        rows, width = self.holdings[client], self.recipe.options.batch_size
        epoch, step = divmod(self._turns[number - 1][client], -(-len(rows) // width))
        if self._epochs.get(client, (None,))[0] != epoch:
            self._epochs[client] = epoch, self._batches(client, epoch)
        batches = self._epochs[client][1]
        return rows[batches[step % len(batches)]]

    def _batches(self, client: str, epoch: int) -> list[Ints]:
        if learner := self.recipe.defences.learners.get(client):
            seed = derive_noise_seed(self.seed, self.secret, "batches", client, epoch)
            with self.runtime.seeded(seed):
                return [batch.cpu().numpy() for batch in learner.batches()]
        size = len(self.holdings[client])
        order = derive_rng(self.seed, "batches", client, epoch).permutation(size)
        # The last batch is filled up from the first, so that all hide a record equally well.
        width = min(self.recipe.options.batch_size, size)
        return list(np.resize(order, (-(-size // width), width)))

    @cached_property
    def _turns(self) -> list[dict[str, int]]:
        """For each round, how often each of its participants has trained before."""
        so_far: Counter[str] = Counter()
        turns = []
        for participants in self.schedule:
            turns.append({client: so_far[client] for client in participants})
            so_far.update(participants)
        return turns


def ever_drawn(draw: Draw, schedule: Schedule, holdings: Mapping[str, Ints], size: int) -> Flags:
    seen = np.zeros(size, dtype=bool)
    unfinished = set(holdings)
    for number, participants in enumerate(schedule, start=1):
        for client in unfinished.intersection(participants):
            seen[draw(number, client)] = True
            if seen[holdings[client]].all():
                unfinished.remove(client)
    return seen


@dataclass(frozen=True, eq=False)
class Pool:
    """One client's records, from which batches with and without the property are drawn."""

    has_property: Flags
    labels: Ints
    fraction: float
    match_labels: bool

    def draw(self, size: int, present: bool, rng: np.random.Generator) -> Ints:
        count = max(round(self.fraction * size), 1) if present else 0
        having, lacking = np.flatnonzero(self.has_property), np.flatnonzero(~self.has_property)
        odds = self._odds_of_like_labels if self.match_labels else None
        return np.append(sample(having, count, rng), sample(lacking, size - count, rng, odds))

    @cached_property
    def _odds_of_like_labels(self) -> Floats | None:
        """Gives the records without the property the mix of classes of those with it."""
        having, lacking = self.labels[self.has_property], self.labels[~self.has_property]
        wanted = np.bincount(having, minlength=self.labels.max() + 1)
        odds = wanted[lacking] / np.bincount(lacking)[lacking]
        return odds / odds.sum() if odds.any() else None


def sample(rows: Ints, size: int, rng: np.random.Generator, odds: Floats | None = None) -> Ints:
    """Without repeats, if there are enough rows."""
    enough = (len(rows) if odds is None else np.count_nonzero(odds)) >= size
    return rng.choice(rows, size, replace=not enough, p=odds) if size else rows[:0]
