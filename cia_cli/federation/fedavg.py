"""Federated averaging (McMahan et al., arXiv 1602.05629)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cia_cli.data.records import Records
from cia_cli.federation.defences import Defences
from cia_cli.federation.stream import Round, Update, held
from cia_cli.hashing import derive_rng, derive_seed
from cia_cli.models.architecture import Weights
from cia_cli.profile import FederationOptions, TrainingOptions
from cia_cli.progress import Listener, silent, track
from cia_cli.runs.manifest import Architecture, UpdateStage
from cia_cli.runtime import Runtime
from cia_cli.training.trainer import Job, train_many

Schedule = Sequence[tuple[str, ...]]
"""The participants of each round."""


def draw_schedule(clients: Sequence[str], options: FederationOptions, seed: int) -> Schedule:
    size = max(round(options.fraction * len(clients)), 1)
    draws = (
        derive_rng(seed, "participants", number).choice(len(clients), size, replace=False)
        for number in range(1, options.rounds + 1)
    )
    return [tuple(clients[place] for place in sorted(draw)) for draw in draws]


@dataclass(frozen=True)
class FedAvg:
    architecture: Architecture
    clients: Mapping[str, Records]
    schedule: Schedule
    options: TrainingOptions
    seed: int
    runtime: Runtime
    defences: Defences = field(default_factory=Defences)

    def rounds(
        self, start: Weights, first: int = 1, listener: Listener = silent
    ) -> Iterator[Round]:
        """Trains from round `first` on. A round depends only on its number and its start."""
        for number in range(first, len(self.schedule) + 1):
            participants = self.schedule[number - 1]
            jobs = (self.job(start, number, client) for client in participants)
            trained = train_many(self.architecture, jobs, self.runtime)
            models = track(trained, f"Round {number}, clients", len(participants), listener)
            updates = tuple(
                self._sent(start, number, client, model)
                for client, model in zip(participants, models, strict=True)
            )
            result = self._aggregate(start, number, updates)
            yield Round(number, held(start), held(result), participants, updates)
            start = result

    def job(self, start: Weights, number: int, client: str) -> Job:
        seed = derive_seed(self.seed, "local training", number, client)
        return Job(
            start,
            self.clients[client],
            self.options,
            self.options.local_epochs,
            seed,
            safeguards=self.defences.safeguards,
            learner=self.defences.learners.get(client),
        )

    def _sent(self, start: Weights, number: int, client: str, model: Weights) -> Update:
        with self.runtime.seeded(derive_seed(self.seed, "client defences", number, client)):
            sent = self.defences.send(start, model)
        stage: UpdateStage = "before_defence" if self.defences.act_on_received else "after_defence"
        return Update(client, len(self.clients[client]), held(sent), stage=stage)

    def _aggregate(self, start: Weights, number: int, updates: Sequence[Update]) -> Weights:
        counts = [update.count for update in updates]
        with self.runtime.seeded(derive_seed(self.seed, "server defences", number)):
            received = (self.defences.receive(start, update.load()) for update in updates)
            mean = weighted_mean(received, counts)
            return self.defences.release(start, mean, max(counts) / sum(counts))


def weighted_mean(models: Iterable[Weights], counts: Sequence[int]) -> Weights:
    total = sum(counts)
    mean: Weights = {}
    for model, count in zip(models, counts, strict=True):
        for name, tensor in model.items():
            mean.setdefault(name, tensor.new_zeros(tensor.shape)).add_(tensor, alpha=count / total)
    return mean
