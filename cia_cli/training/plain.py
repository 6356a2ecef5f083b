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
from cia_cli.tasks.catalogue import task_of
from cia_cli.training.augmentation import augmented
from cia_cli.training.job import PROBE_SIZE, Job
from cia_cli.training.recipe import optimiser_for


def train_one(architecture: Architecture, job: Job, runtime: Runtime) -> Weights:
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
        batches = [rows for rows in _batches(job, epoch, runtime) if len(rows) != 1 or not mixes]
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


def _batches(job: Job, epoch: int, runtime: Runtime) -> Sequence[torch.Tensor]:
    if job.learner:
        return job.learner.batches()
    return torch.split(job.order(epoch).to(runtime.device), job.options.batch_size)


def _fits(network: nn.Module, job: Job, runtime: Runtime) -> bool:
    assert job.stop_at_loss is not None
    loss = outputs.mean_loss(network.eval(), job.records[:PROBE_SIZE], runtime)
    network.train()
    return loss <= job.stop_at_loss
