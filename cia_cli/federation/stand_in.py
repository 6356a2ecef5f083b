"""A federation like the target's on the attacker's own records, which makes a shadow model."""

from collections import deque
from dataclasses import replace

import numpy as np

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.federation.batches import OneBatchEach, workloads
from cia_cli.federation.fedavg import FedAvg
from cia_cli.federation.protocol import draw_schedule
from cia_cli.federation.sgd import SynchronisedSgd
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import FederationOptions
from cia_cli.training.job import Job
from cia_cli.training.recipe import Recipe


def federate(
    options: FederationOptions,
    architecture: Architecture,
    recipe: Recipe,
    job: Job,
    runtime: Runtime,
) -> Weights:
    """The final model of equal clients that share the job's records."""
    parts = np.array_split(np.arange(len(job.records)), min(options.clients, len(job.records)))
    holdings = {str(place): rows for place, rows in enumerate(parts)}
    schedule, by_batch = draw_schedule(list(holdings), options, job.seed), options.protocol == "sgd"
    work = workloads(holdings, schedule, recipe.options, by_batch)
    recipe = replace(recipe, defences=recipe.defences.for_clients(work, Layout.of(architecture)))
    size, learners = recipe.options.batch_size, recipe.defences.learners
    batches = OneBatchEach(holdings, schedule, size, learners, job.seed, runtime)

    def records(number: int, client: str) -> Records:
        return job.records[batches(number, client) if by_batch else holdings[client]]

    kind = SynchronisedSgd if by_batch else FedAvg
    rounds = kind(architecture, records, schedule, recipe, job.seed, runtime).rounds(job.start)
    return deque(rounds, maxlen=1)[0].result()
