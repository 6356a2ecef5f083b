"""Stands in for BatchNorm's statistics where they stay with the clients, as in FedBN.

With the statistics that the server has, the model is not the one that any client uses, and seems
to leak little. An attacker would take them from records of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.stream import Loader, Round
from cia_cli.core.weights import Weights
from cia_cli.data.dataset import Dataset
from cia_cli.models.architecture import build, skeleton
from cia_cli.schema.documents.premises import Premise
from cia_cli.schema.manifest import Architecture
from cia_cli.signals import outputs

_RECORDS = 512
LOCAL_STATISTICS = Premise(
    name="model",
    status="failed",
    cause="BatchNorm stays with the clients, so its statistics are taken from the non-members",
    remedy="A client's own model may leak more. Audit that too, with --weights.",
)


def with_own_statistics(
    rounds: Sequence[Round], architecture: Architecture, dataset: Dataset, runtime: Runtime
) -> tuple[Round, ...] | None:
    """None if the recording's are those that trained: they change, or suit the members better."""
    layers = [
        name
        for name, layer in skeleton(architecture).named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats
    ]
    if not (layers and (len(rounds) > 1 or rounds[0].participants)):
        return None
    first, final = rounds[0].start(), rounds[-1].result()
    means = {name: f"{name}.running_mean" for name in layers}
    still = [name for name, mean in means.items() if torch.allclose(first[mean], final[mean])]
    if not still:
        return None
    sides = dataset.records[: dataset.train_size], dataset.records[dataset.train_size :]
    members, others = (records[:: -(-len(records) // _RECORDS)] for records in sides)

    @cache
    def statistics(model: Loader) -> Weights:
        return _gathered(build(architecture, model(), runtime), still, others, runtime)

    def load(own: Loader, model: Loader) -> Weights:
        return own() | statistics(model)

    def changed(round: Round) -> Round:
        updates = tuple(
            replace(u, load=partial(load, u.load, round.start)) if u.kind == "weights" else u
            for u in round.updates
        )
        start, result = (partial(load, each, each) for each in (round.start, round.result))
        return replace(round, start=start, result=result, updates=updates)

    estimated = tuple(map(changed, rounds))
    as_recorded, as_estimated = (
        outputs.mean_loss(build(architecture, model, runtime), members, runtime)
        for model in (final, estimated[-1].result())
    )
    return None if as_recorded <= as_estimated else estimated


def _gathered(network: nn.Module, layers: list[str], records: Records, runtime: Runtime) -> Weights:
    for name in layers:
        layer = network.get_submodule(name)
        assert isinstance(layer, nn.modules.batchnorm._BatchNorm)
        layer.momentum = 1.0
        layer.train()
    # In one batch, since the records may come sorted by class.
    outputs.logits(network, records, replace(runtime, batch_size=len(records)))
    names = (f"{name}.running_{part}" for name in layers for part in ("mean", "var"))
    return {name: network.get_buffer(name).cpu() for name in names}
