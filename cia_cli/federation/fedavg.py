"""Federated averaging (McMahan et al., arXiv 1602.05629)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cia_cli.data.records import Records
from cia_cli.federation.stream import Round, Update, held
from cia_cli.hashing import derive_rng, derive_seed
from cia_cli.models.architecture import Weights
from cia_cli.profile import FederationOptions, TrainingOptions
from cia_cli.progress import Listener, silent, track
from cia_cli.runs.manifest import Architecture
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
                Update(client, len(self.clients[client]), held(model))
                for client, model in zip(participants, models, strict=True)
            )
            result = weighted_mean(updates)
            yield Round(number, held(start), held(result), participants, updates)
            start = result

    def job(self, start: Weights, number: int, client: str) -> Job:
        seed = derive_seed(self.seed, "local training", number, client)
        return Job(start, self.clients[client], self.options, self.options.local_epochs, seed)


def weighted_mean(updates: Sequence[Update]) -> Weights:
    """The mean of the local models, weighted by their numbers of records."""
    total = sum(update.count for update in updates)
    mean: Weights = {}
    for update in updates:
        for name, tensor in update.load().items():
            mean.setdefault(name, tensor.new_zeros(tensor.shape)).add_(
                tensor, alpha=update.count / total
            )
    return mean
