"""Plays one round of a simulated run again, with a model that the server has tampered with."""

from dataclasses import replace

from cia_cli.base.progress import Listener
from cia_cli.core.stream import Round, held
from cia_cli.core.weights import Weights
from cia_cli.federation.plan import Plan
from cia_cli.models.imprint import Imprint


def tampered_round(
    plan: Plan, number: int, model: Weights, imprint: Imprint, listener: Listener
) -> Round:
    """The same clients train on the same records, by the run's recipe and with its defences."""
    architecture = plan.architecture.model_copy(update={"imprint": len(imprint.bias)})
    # Only the plain trainer takes any network.
    options = plan.runtime.options.model_copy(update={"trainer": "plain"})
    runtime, start = replace(plan.runtime, options=options), imprint.before(model)
    federation = replace(plan.actual_federation(), architecture=architecture, runtime=runtime)
    clients = federation.schedule[number - 1]
    work = [(client, federation.records(number, client)) for client in clients]
    updates = tuple(federation.updates(start, number, work, listener))
    result = federation.aggregate(start, number, updates)
    return Round(number, held(start), held(result), clients, updates)
