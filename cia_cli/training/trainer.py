"""`train_many`, through which every client and every shadow model is trained."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import islice

import torch
from torch import nn

from cia_cli.base.memory import free_memory
from cia_cli.base.parallel import forks, team
from cia_cli.base.runtime import Runtime
from cia_cli.core.weights import Weights, size_in_bytes
from cia_cli.models.architecture import build, weights_of
from cia_cli.models.layout import mixes_records
from cia_cli.schema.manifest import Architecture
from cia_cli.signals import outputs
from cia_cli.training.augmentation import augmented
from cia_cli.training.recipe import PROBE_SIZE, Job, optimiser_for, proximal_pull
from cia_cli.training.stacked import train_stacked
from cia_cli.training.steps import Steps

_JOBS_PER_WORKER = 16
# Bytes of weights times records seen: about a second's training, which repays a fork.
_WORTH_A_FORK = 10**10
# Waiting jobs, and the records that lie on the device, each get this share of the room.
_SHARE = 1 / 4


def train_many(
    architecture: Architecture, jobs: Iterable[Job], runtime: Runtime
) -> Iterator[Weights]:
    """Yields each job's weights, in order. Beyond rounding, they depend on that job alone."""
    remaining = iter(jobs)
    for job in remaining:
        some = [job, *islice(remaining, _at_once(job, runtime) - 1)]
        if team.size() == 1 or any(job.keeps_state for job in some):
            yield from _here(architecture, some, runtime)
            continue
        width = -(-len(some) // team.size())
        width = width if _stacks(runtime) else min(width, runtime.workers)
        groups = (some[first : first + width] for first in range(0, len(some), width))
        for models in team.share(partial(_all_here, architecture), groups, runtime):
            yield from models


def _stacks(runtime: Runtime) -> bool:
    asked = runtime.options.trainer
    return runtime.accelerated if asked == "auto" else asked == "stacked"


def _at_once(job: Job, runtime: Runtime) -> int:
    """How many such jobs to take. Main memory holds the start and the result of each."""
    wanted = runtime.options.stack if _stacks(runtime) else _JOBS_PER_WORKER * runtime.workers
    room = _SHARE * (free_memory() if runtime.accelerated else runtime.room_to_go_on)
    fitting = int(room // max(2 * size_in_bytes(job.start), 1))
    return max(min(wanted * team.size(), fitting), team.size())


def _all_here(architecture: Architecture, jobs: Sequence[Job], runtime: Runtime) -> list[Weights]:
    return list(_here(architecture, jobs, runtime))


def _here(architecture: Architecture, jobs: Sequence[Job], runtime: Runtime) -> Iterable[Weights]:
    if _stacks(runtime) and (done := train_stacked(architecture, jobs, runtime)):
        return done
    train = partial(train_one, architecture, runtime=runtime)
    workers = min(runtime.workers, len(jobs))
    work = size_in_bytes(jobs[0].start) * sum(len(job.records) * job.epochs for job in jobs)
    if workers < 2 or work < _WORTH_A_FORK or any(job.keeps_state for job in jobs):
        return map(train, jobs)
    workers, room = _workers_that_fit(architecture, jobs, runtime, workers)
    if workers < 2:
        return map(train, jobs)
    # Optimisers import this on first use, which would take each worker a second in each round.
    import_module("torch._dynamo")
    return forks.in_forks(partial(train, room=room, workers=workers), jobs, workers)


def _workers_that_fit(
    architecture: Architecture, jobs: Sequence[Job], runtime: Runtime, most: int
) -> tuple[int, int]:
    """Their number, and the room that they share.

    A batch is split by the whole room, so that the number of workers changes no weight.
    """
    job = max(jobs, key=lambda job: len(job.records))
    network = build(architecture, job.start, runtime)
    room = runtime.room_to_go_on
    steps = Steps(network, job.records, job.options, runtime, job.learner, room)
    # A worker also holds its network, its result, and the bytes in which it sends that.
    return steps.side_by_side(most, besides=3 * size_in_bytes(job.start)), room


def train_one(
    architecture: Architecture,
    job: Job,
    runtime: Runtime,
    room: int | None = None,
    workers: int = 1,
) -> Weights:
    """The plain path. Any model can take it, and the others are tested against it.

    So many `workers` share the `room`, which is by default what the budget has left.
    """
    with runtime.as_a_worker():
        network = build(architecture, job.start, runtime)
        steps = Steps(network, job.records, job.options, runtime, job.learner, room)
        all_fit = workers * job.records.nbytes <= _SHARE * steps.spare
        with runtime.seeded(job.global_seed):
            _train(network, steps, job, runtime, all_fit)
        return weights_of(network)


def _train(network: nn.Module, steps: Steps, job: Job, runtime: Runtime, all_fit: bool) -> None:
    """The records lie on the device if they `all_fit`, and otherwise go there by the batch."""
    options, device = job.options, runtime.device
    optimiser = optimiser_for(network.parameters(), options, runtime)
    pull = proximal_pull(network.parameters(), options)
    records = job.records.to(device) if all_fit else job.records
    for safeguard in job.safeguards:
        safeguard.prepare(network)
    network.train()
    # BatchNorm cannot take statistics from one record.
    mixes = mixes_records(network)
    for epoch in range(job.epochs):
        drawn = job.learner.batches() if job.learner else job.order(epoch).split(options.batch_size)
        batches = [rows for rows in drawn if len(rows) != 1 or not mixes]
        if batches and all_fit and runtime.accelerated:
            # Each copy waits for the device, so the epoch's rows go in one.
            batches = list(torch.cat(batches).to(device).split(list(map(len, batches))))
        for step, rows in enumerate(batches, start=1):
            steps.backward(augmented(options.augment, records[rows].to(device)))
            pull()
            for safeguard in job.safeguards:
                safeguard.adjust_gradients(network)
            optimiser.step()
            if job.probes_after(step, len(batches)) and _fits(network, job, runtime):
                return


def _fits(network: nn.Module, job: Job, runtime: Runtime) -> bool:
    assert job.stop_at_loss is not None
    loss = outputs.mean_loss(network.eval(), job.records[:PROBE_SIZE], runtime)
    network.train()
    return loss <= job.stop_at_loss
