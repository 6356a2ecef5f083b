"""Federations that an attacker stages: one that makes a shadow model, and a tampered round."""

from collections import deque
from dataclasses import replace

import numpy as np

from cia_cli.base.progress import Listener
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import Round
from cia_cli.core.weights import Weights
from cia_cli.federation.batches import OneBatchEach
from cia_cli.federation.plan import Plan
from cia_cli.federation.protocol import Federation, draw_schedule
from cia_cli.federation.sgd import SynchronisedSgd
from cia_cli.models.imprint import Imprint
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.training.outline import Outline
from cia_cli.training.recipe import Job
from cia_cli.training.shadows import Imitation


def federate(like: Imitation, architecture: Architecture, job: Job, runtime: Runtime) -> Weights:
    """The final model of equal clients like the target's, which share the job's records."""
    options, recipe = like.federation, like.recipe
    assert options is not None
    parts = np.array_split(np.arange(len(job.records)), min(options.clients, len(job.records)))
    holdings = {str(place): rows for place, rows in enumerate(parts)}
    schedule, by_batch = draw_schedule(list(holdings), options, job.seed), options.protocol == "sgd"
    sizes = {client: len(rows) for client, rows in holdings.items()}
    work = Outline(recipe.options, sizes, schedule, by_batch).workloads
    recipe = replace(recipe, defences=recipe.defences.for_clients(work, Layout.of(architecture)))
    batches = OneBatchEach(holdings, schedule, recipe, job.seed, runtime)

    def records(number: int, client: str) -> Records:
        return job.records[batches(number, client) if by_batch else holdings[client]]

    kind = SynchronisedSgd if by_batch else Federation
    rounds = kind(architecture, records, schedule, recipe, job.seed, runtime).rounds(job.start)
    return deque(rounds, maxlen=1)[0].result()


def tampered_round(
    plan: Plan, number: int, model: Weights, imprint: Imprint, listener: Listener
) -> Round:
    """Plays one round of a simulated run again, with a model that the server has tampered with.

    The same clients train on the same records, by the run's recipe and with its defences.
    """
    architecture = plan.architecture.model_copy(update={"imprint": len(imprint.bias)})
    # Only the plain trainer takes any network.
    options = plan.runtime.options.model_copy(update={"trainer": "plain"})
    runtime, start = replace(plan.runtime, options=options), imprint.before(model)
    federation = replace(plan.actual_federation(), architecture=architecture, runtime=runtime)
    return federation.round(start, number, listener)
