"""Everything about a simulated federation that is settled before its first round."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cia_cli.data.dataset import Dataset
from cia_cli.data.records import Records
from cia_cli.data.split import split, without_absent_clients
from cia_cli.data.truth import Truth
from cia_cli.errors import InputError
from cia_cli.federation.defences import Defences
from cia_cli.federation.fedavg import FedAvg, Schedule, draw_schedule
from cia_cli.hashing import derive_seed
from cia_cli.models.architecture import Weights, choose_architecture, initial_weights
from cia_cli.profile import Profile
from cia_cli.runs.manifest import Architecture
from cia_cli.runtime import Runtime
from cia_cli.training.safeguard import Workload


@dataclass(frozen=True)
class Plan:
    profile: Profile
    dataset: Dataset
    truth: Truth
    schedule: Schedule
    architecture: Architecture
    runtime: Runtime

    @classmethod
    def draw(cls, profile: Profile, dataset: Dataset) -> "Plan":
        shape = tuple(dataset.records.stored.shape[1:])
        architecture = choose_architecture(profile.model.name, shape, len(dataset.classes))
        truth = split(dataset, profile)
        schedule = draw_schedule(truth.clients, profile.federation, profile.seed)
        truth = without_absent_clients(truth, {client for round in schedule for client in round})
        if not len(truth.rows("evaluate", member=True)):
            raise InputError(
                "The clients that get to train hold too few records to evaluate any.",
                "Use fewer clients, more rounds or a larger federation.fraction.",
            )
        return cls(profile, dataset, truth, schedule, architecture, Runtime.create(profile.runtime))

    @cached_property
    def start(self) -> Weights:
        seed = derive_seed(self.profile.seed, "initial model")
        return initial_weights(self.architecture, seed, self.runtime)

    @cached_property
    def members(self) -> Records:
        return self.dataset.select(np.flatnonzero(self.truth.member))

    @cached_property
    def test_records(self) -> Records:
        return self.dataset.select(self.truth.rows("evaluate", "calibrate", member=False))

    @cached_property
    def kept_updates(self) -> list[set[str]]:
        """For each round, the clients whose update is among the last ones of theirs to keep."""
        limit = self.profile.storage.keep_updates
        later: Counter[str] = Counter()
        kept = []
        for participants in reversed(self.schedule):
            kept.append({c for c in participants if limit == "all" or later[c] < limit})
            later.update(participants)
        return kept[::-1]

    @cached_property
    def defences(self) -> Defences:
        options = self.profile.training
        turns = Counter(client for participants in self.schedule for client in participants)
        sizes = np.bincount(self.truth.owner[self.truth.member]).tolist()
        workloads = {
            client: Workload(size, options.batch_size, turns[client] * options.local_epochs)
            for client, size in zip(self.truth.clients, sizes, strict=True)
        }
        return Defences.of(self.profile, workloads)

    def federation(self) -> FedAvg:
        clients = {
            client: self.dataset.select(np.flatnonzero(self.truth.owner == place))
            for place, client in enumerate(self.truth.clients)
        }
        options, seed = self.profile.training, self.profile.seed
        return FedAvg(
            self.architecture, clients, self.schedule, options, seed, self.runtime, self.defences
        )
