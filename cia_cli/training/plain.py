"""Trains one model. Any model can take this path, and the others are tested against it."""

from collections.abc import Sequence

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build, weights_of
from cia_cli.models.layout import mixes_records
from cia_cli.schema.manifest import Architecture
from cia_cli.signals import outputs
from cia_cli.training.job import PROBE_SIZE, Job


def train_one(architecture: Architecture, job: Job, runtime: Runtime) -> Weights:
    network = build(architecture, job.start, runtime)
    with runtime.seeded(job.seed):
        _train(network, job, runtime)
    return weights_of(network)


def plain_backward(network: nn.Module, batch: Records) -> None:
    nn.functional.cross_entropy(network(batch.inputs), batch.labels).backward()


def _train(network: nn.Module, job: Job, runtime: Runtime) -> None:
    options = job.options
    # On a GPU, torch's default already steps all the tensors together.
    fused = None if runtime.accelerated else True
    optimiser = torch.optim.SGD(
        network.parameters(), lr=options.learning_rate, momentum=options.momentum, fused=fused
    )
    records = job.records.to(runtime.device)
    for safeguard in job.safeguards:
        safeguard.prepare(network)
    network.train()
    # BatchNorm cannot take statistics from one record.
    mixes = mixes_records(network)
    for epoch in range(job.epochs):
        batches = [rows for rows in _batches(job, epoch, runtime) if len(rows) != 1 or not mixes]
        for step, rows in enumerate(batches, start=1):
            optimiser.zero_grad()
            _backward(network, records[rows], job, runtime)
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
        logits = network(batch.inputs)
    nn.functional.cross_entropy(logits.float(), batch.labels).backward()


def _batches(job: Job, epoch: int, runtime: Runtime) -> Sequence[torch.Tensor]:
    if job.learner:
        return job.learner.batches()
    return torch.split(job.order(epoch).to(runtime.device), job.options.batch_size)


def _fits(network: nn.Module, job: Job, runtime: Runtime) -> bool:
    assert job.stop_at_loss is not None
    probe = job.records[:PROBE_SIZE]
    logits = outputs.logits(network.eval(), probe, runtime)
    network.train()
    return bool(outputs.losses(logits, probe.labels).mean() <= job.stop_at_loss)
