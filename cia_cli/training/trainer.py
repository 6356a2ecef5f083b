"""`train_many`, through which every client and every shadow model is trained."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from cia_cli.data.records import Records
from cia_cli.hashing import derive_rng
from cia_cli.models.architecture import Weights, build, weights_of
from cia_cli.models.layout import mixes_records
from cia_cli.profile import TrainingOptions
from cia_cli.runs.manifest import Architecture
from cia_cli.runtime import Runtime
from cia_cli.signals import outputs
from cia_cli.training.safeguard import Learner, Safeguard

_PROBE_SIZE = 1000
_PROBES_PER_EPOCH = 4


@dataclass(frozen=True)
class Job:
    """Train `start` on `records` with SGD and a fresh optimiser."""

    start: Weights
    records: Records
    options: TrainingOptions
    epochs: int
    seed: int
    stop_at_loss: float | None = None
    """Stop early once the mean loss on a sample of the records is this low."""
    safeguards: tuple[Safeguard, ...] = ()
    learner: Learner | None = None
    keeps_state: bool = False
    """Whether its learner remembers something, so that it must train in this process."""


def train_many(
    architecture: Architecture, jobs: Iterable[Job], runtime: Runtime
) -> Iterator[Weights]:
    """Yields each job's weights, in order. A result depends on its own job alone."""
    for job in jobs:
        network = build(architecture, job.start, runtime)
        with runtime.seeded(job.seed):
            _train(network, job, runtime)
        yield weights_of(network)


def epoch_order(job: Job, epoch: int) -> torch.Tensor:
    return torch.from_numpy(derive_rng(job.seed, "order", epoch).permutation(len(job.records)))


def _train(network: nn.Module, job: Job, runtime: Runtime) -> None:
    options = job.options
    # On a GPU, torch's default already steps all the tensors together.
    fused = None if runtime.accelerated else True
    optimiser = torch.optim.SGD(
        network.parameters(), lr=options.learning_rate, momentum=options.momentum, fused=fused
    )
    records = job.records.to(runtime.device)
    backward = job.learner.backward if job.learner else plain_backward
    for safeguard in job.safeguards:
        safeguard.prepare(network)
    network.train()
    # BatchNorm cannot take statistics from one record.
    mixes = mixes_records(network)
    for epoch in range(job.epochs):
        batches = [rows for rows in _batches(job, epoch, runtime) if len(rows) != 1 or not mixes]
        steps_between_probes = max(len(batches) // _PROBES_PER_EPOCH, 1)
        for step, rows in enumerate(batches, start=1):
            optimiser.zero_grad()
            backward(network, records[rows])
            for safeguard in job.safeguards:
                safeguard.adjust_gradients(network)
            optimiser.step()
            if step % steps_between_probes == 0 and _fits(network, job, runtime):
                return


def _batches(job: Job, epoch: int, runtime: Runtime) -> Sequence[torch.Tensor]:
    if job.learner:
        return job.learner.batches()
    return torch.split(epoch_order(job, epoch).to(runtime.device), job.options.batch_size)


def plain_backward(network: nn.Module, batch: Records) -> None:
    nn.functional.cross_entropy(network(batch.inputs), batch.labels).backward()


def _fits(network: nn.Module, job: Job, runtime: Runtime) -> bool:
    if job.stop_at_loss is None:
        return False
    probe = job.records[:_PROBE_SIZE]
    logits = outputs.logits(network.eval(), probe, runtime)
    network.train()
    return bool(outputs.losses(logits, probe.labels).mean() <= job.stop_at_loss)
