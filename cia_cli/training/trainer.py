"""`train_many`, through which every client and every shadow model is trained."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import islice

from cia_cli.base.parallel import forks, team
from cia_cli.base.runtime import Runtime
from cia_cli.core.weights import Weights, size_in_bytes
from cia_cli.schema.manifest import Architecture
from cia_cli.training.job import Job
from cia_cli.training.plain import train_one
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
    if runtime.options.trainer == "stacked" and (
        done := train_stacked(architecture, jobs, runtime)
    ):
        return done

    def train(job: Job) -> Weights:
        with runtime.as_a_worker():
            return train_one(architecture, job, runtime)

    workers = min(runtime.workers, len(jobs))
    work = size_in_bytes(jobs[0].start) * sum(len(job.records) * job.epochs for job in jobs)
    if workers < 2 or work < _WORTH_A_FORK or any(job.keeps_state for job in jobs):
        return map(train, jobs)
    # Optimisers import this on first use, which would take each worker a second in each round.
    import_module("torch._dynamo")
    return forks.in_forks(train, jobs, workers)
