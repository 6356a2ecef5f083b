"""`train_many`, through which every client and every shadow model is trained."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import islice

import torch
from torch import nn

from cia_cli.base.parallel import forks, team
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights, size_in_bytes
from cia_cli.models.architecture import build, weights_of
from cia_cli.models.layout import mixes_records
from cia_cli.schema.manifest import Architecture
from cia_cli.signals import outputs
from cia_cli.tasks.catalogue import task_of
from cia_cli.training.augmentation import augmented
from cia_cli.training.recipe import PROBE_SIZE, Job, optimiser_for
from cia_cli.training.stacked import train_stacked

_JOBS_PER_WORKER = 16
# Bytes of weights times records seen: about a second's training, which repays a fork.
_WORTH_A_FORK = 10**10


def train_many(
    architecture: Architecture, jobs: Iterable[Job], runtime: Runtime
) -> Iterator[Weights]:
    """Yields each job's weights, in order. A result depends on its own job alone."""
    stacking, remaining = runtime.options.trainer == "stacked", iter(jobs)
    each = runtime.options.stack if stacking else _JOBS_PER_WORKER * runtime.workers
    while some := list(islice(remaining, each * team.size())):
        if team.size() == 1 or any(job.keeps_state for job in some):
            yield from _here(architecture, some, runtime)
            continue
        width = -(-len(some) // team.size()) if stacking else runtime.workers
        groups = (some[first : first + width] for first in range(0, len(some), width))
        for models in team.share(partial(_all_here, architecture), groups, runtime):
            yield from models


def _all_here(architecture: Architecture, jobs: Sequence[Job], runtime: Runtime) -> list[Weights]:
    return list(_here(architecture, jobs, runtime))


def _here(architecture: Architecture, jobs: Sequence[Job], runtime: Runtime) -> Iterable[Weights]:
    stacking = runtime.options.trainer == "stacked"
    if stacking and (done := train_stacked(architecture, jobs, runtime)):
        return done
    train = partial(train_one, architecture, runtime=runtime)
    workers = min(runtime.workers, len(jobs))
    work = size_in_bytes(jobs[0].start) * sum(len(job.records) * job.epochs for job in jobs)
    if workers < 2 or work < _WORTH_A_FORK or any(job.keeps_state for job in jobs):
        return map(train, jobs)
    # Optimisers import this on first use, which would take each worker a second in each round.
    import_module("torch._dynamo")
    return forks.in_forks(train, jobs, workers)


def train_one(architecture: Architecture, job: Job, runtime: Runtime) -> Weights:
    """The plain path. Any model can take it, and the others are tested against it."""
    with runtime.as_a_worker():
        network = build(architecture, job.start, runtime)
        with runtime.seeded(job.seed if job.noise_seed is None else job.noise_seed):
            _train(network, job, runtime)
        return weights_of(network)


def batch_loss(network: nn.Module, batch: Records) -> torch.Tensor:
    task = task_of(network)
    return task.losses(task.forward(network, batch).float(), batch.labels).mean()


def _train(network: nn.Module, job: Job, runtime: Runtime) -> None:
    options = job.options
    optimiser = optimiser_for(network, options, runtime)
    anchors = {p: p.detach().clone() for p in network.parameters() if options.proximal}
    records = job.records.to(runtime.device)
    for safeguard in job.safeguards:
        safeguard.prepare(network)
    network.train()
    # BatchNorm cannot take statistics from one record.
    mixes = mixes_records(network)
    for epoch in range(job.epochs):
        if job.learner:
            drawn = job.learner.batches()
        else:
            drawn = job.order(epoch).to(runtime.device).split(options.batch_size)
        batches = [rows for rows in drawn if len(rows) != 1 or not mixes]
        for step, rows in enumerate(batches, start=1):
            optimiser.zero_grad()
            _backward(network, augmented(options.augment, records[rows]), job, runtime)
            for parameter, anchor in anchors.items():
                # FedProx (Li et al., arXiv 1812.06127) adds mu/2 |w - start|^2 to the loss.
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.detach() - anchor, alpha=options.proximal)
            for safeguard in job.safeguards:
                safeguard.adjust_gradients(network)
            optimiser.step()
            if job.probes_after(step, len(batches)) and _fits(network, job, runtime):
                return


def _backward(network: nn.Module, batch: Records, job: Job, runtime: Runtime) -> None:
    if job.learner:
        job.learner.backward(network, batch)
        return
    with runtime.training_precision():
        loss = batch_loss(network, batch)
    loss.backward()


def _fits(network: nn.Module, job: Job, runtime: Runtime) -> bool:
    assert job.stop_at_loss is not None
    loss = outputs.mean_loss(network.eval(), job.records[:PROBE_SIZE], runtime)
    network.train()
    return loss <= job.stop_at_loss
