"""Federated averaging (McMahan et al., arXiv 1602.05629)."""

from collections.abc import Iterator, Sequence

from cia_cli.base.hashing import derive_seed
from cia_cli.base.progress import Listener, silent, track
from cia_cli.core.records import Records
from cia_cli.core.stream import Update, held
from cia_cli.core.weights import Weights
from cia_cli.federation.protocol import Federation
from cia_cli.training.job import Job
from cia_cli.training.trainer import train_many


class FedAvg(Federation):
    def updates(
        self,
        start: Weights,
        number: int,
        work: Sequence[tuple[str, Records]],
        listener: Listener = silent,
    ) -> Iterator[Update]:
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
        models, counts = (u.load() for u in updates), [update.count for update in updates]
        mean = self.defended_mean(start, number, models, counts)
        # The mean of equal numbers can differ from them in the last digit.
        return self.layout.tied(mean | {name: start[name] for name in self.layout.frozen})
