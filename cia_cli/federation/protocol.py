"""Who trains on what in each round, and the stream of rounds that results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from cia_cli.base.hashing import derive_noise_seed, derive_rng, derive_seed
from cia_cli.base.progress import Listener, silent, track
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import Round, Update, held
from cia_cli.core.weights import Weights
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture, UpdateStage
from cia_cli.schema.profile import FederationOptions
from cia_cli.training.defences import Defences, Learner
from cia_cli.training.recipe import Job, Recipe
from cia_cli.training.trainer import train_many

Schedule = Sequence[tuple[str, ...]]
"""The participants of each round."""
Work = Sequence[tuple[str, Records]]
"""Each participant of one round, with what it trains on."""


def draw_schedule(clients: Sequence[str], options: FederationOptions, seed: int) -> Schedule:
    size = max(round(options.fraction * len(clients)), 1)
    rngs = (derive_rng(seed, "participants", number) for number in range(1, options.rounds + 1))
    draws = (rng.choice(len(clients), size, replace=False) for rng in rngs)
    return [tuple(clients[place] for place in sorted(draw)) for draw in draws]


@dataclass(frozen=True)
class Federation:
    """Federated averaging (McMahan et al., arXiv 1602.05629).

    Another protocol replaces `updates` and `aggregate`.
    """

    architecture: Architecture
    records: Callable[[int, str], Records]
    """What a client trains on in the round of that number."""
    schedule: Schedule
    recipe: Recipe
    seed: int
    runtime: Runtime
    attackers: Mapping[str, Learner] = field(default_factory=dict)
    """Clients that compute something other than the main task's gradient."""
    secret: bytes | None = field(default=None, repr=False)
    """What the defences draw from. None: they draw from `seed`."""

    def rounds(
        self, start: Weights, after: Round | None = None, listener: Listener = silent
    ) -> Iterator[Round]:
        """From `start`, or from the end of `after`. Neither earlier rounds nor order matter."""
        for number in range(after.number + 1 if after else 1, len(self.schedule) + 1):
            start, before = (after.result(), after.start()) if after else (start, None)
            yield (after := self.round(start, number, listener, before))

    def round(
        self, start: Weights, number: int, listener: Listener, before: Weights | None = None
    ) -> Round:
        clients = self.schedule[number - 1]
        work = [(client, self.records(number, client)) for client in clients]
        updates = tuple(self.updates(start, number, work, listener))
        result = self.aggregate(start, number, updates, before)
        return Round(number, held(start), held(result), clients, updates)

    def updates(
        self, start: Weights, number: int, work: Work, listener: Listener = silent
    ) -> Iterator[Update]:
        """What each client sends, after its defences."""
        jobs = [self.job(start, number, client, records) for client, records in work]
        trained = train_many(self.architecture, jobs, self.runtime)
        models = track(trained, f"Round {number}, clients", len(work), listener)
        for (client, records), model in zip(work, models, strict=True):
            sent = self.layout.tied(self.sent(start, number, client, model))
            yield Update(client, len(records), held(sent), stage=self.stage)

    def job(self, start: Weights, number: int, client: str, records: Records) -> Job:
        return Job(
            start,
            records,
            self.recipe.in_round(number),
            self.recipe.options.local_epochs,
            derive_seed(self.seed, "local training", number, client),
            safeguards=self.defences.safeguards,
            learner=self.learner(client),
            keeps_state=client in self.attackers,
            noise_seed=self.local_seed(number, client),
        )

    def aggregate(
        self, start: Weights, number: int, updates: Sequence[Update], before: Weights | None = None
    ) -> Weights:
        """The next global model. `before` is the one that came before `start`."""
        models, counts = (u.load() for u in updates), [update.count for update in updates]
        mean = self.defended_mean(start, number, models, counts)
        # The mean of equal numbers can differ from them in the last digit.
        return self.layout.tied(mean | {name: start[name] for name in self.layout.frozen})

    @property
    def defences(self) -> Defences:
        return self.recipe.defences

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.architecture)

    @property
    def stage(self) -> UpdateStage:
        return "before_defence" if self.defences.act_on_received else "after_defence"

    def learner(self, client: str) -> Learner | None:
        return self.attackers.get(client) or self.defences.learners.get(client)

    def local_seed(self, number: int, client: str) -> int | bytes:
        """Seeds a client's own training, which is secret only if a defence can add noise to it."""
        secret = self.secret if self.defences.act_on_gradients else None
        return derive_noise_seed(self.seed, secret, "local training", number, client)

    def sent(self, start: Weights, number: int, client: str, model: Weights) -> Weights:
        seed = derive_noise_seed(self.seed, self.secret, "client defences", number, client)
        with self.runtime.seeded(seed):
            return self.defences.send(start, model, self.layout.trained)

    def defended_mean(
        self, start: Weights, number: int, models: Iterable[Weights], counts: Sequence[float]
    ) -> Weights:
        names = self.layout.trained
        seed = derive_noise_seed(self.seed, self.secret, "server defences", number)
        with self.runtime.seeded(seed):
            mean = weighted_mean((self.defences.receive(start, m, names) for m in models), counts)
            return self.defences.release(start, mean, names, max(counts) / sum(counts))


def weighted_mean(models: Iterable[Weights], counts: Sequence[float]) -> Weights:
    """A tensor of whole numbers, such as BatchNorm's count of batches, takes the largest."""
    total = sum(counts)
    mean: Weights = {}
    for model, count in zip(models, counts, strict=True):
        for name, tensor in model.items():
            if not tensor.is_floating_point():
                mean[name] = torch.maximum(mean.get(name, tensor), tensor)
            elif name in mean:
                mean[name].add_(tensor, alpha=count / total)
            else:
                mean[name] = tensor * (count / total)
    return mean
