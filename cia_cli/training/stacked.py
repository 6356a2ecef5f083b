"""Trains many models at once: their tensors are stacked, and one `vmap` steps them all.

The records of all lie on the device. A batch that is short is padded with rows that weigh
nothing, and a model that has finished takes steps of length 0.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.nn.utils.rnn import pad_sequence

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.tasks.catalogue import task_named, task_of
from cia_cli.training.recipe import PROBE_SIZE, Job

_PADDING = -1
_PLAIN_SGD = {"local_epochs", "batch_size", "learning_rate", "momentum", "schedule", "train_only"}


def train_stacked(
    architecture: Architecture, jobs: Sequence[Job], runtime: Runtime
) -> list[Weights] | None:
    """None if they cannot be stacked: more than plain SGD, BatchNorm, or what `vmap` refuses."""
    layout = Layout.of(architecture)
    plain = jobs[0].options.model_dump().keys() <= _PLAIN_SGD and all(
        job.options == jobs[0].options and not (job.safeguards or job.learner) for job in jobs
    )
    one_input = type(task_named(architecture.task)).forward is Task.forward
    if layout.has_statistics or jobs[0].records.fields or not (plain and one_input):
        return None
    try:
        stack = _Stack(architecture, layout, jobs, runtime)
        stack.train()
    except RuntimeError:
        return None
    return stack.weights()


class _Stack:
    def __init__(
        self, architecture: Architecture, layout: Layout, jobs: Sequence[Job], runtime: Runtime
    ) -> None:
        self._layout, self._jobs, self._runtime = layout, jobs, runtime
        self._network, device = build(architecture, jobs[0].start, runtime), runtime.device
        names = (name for name in jobs[0].start if name not in layout.aliases)
        self._tensors = {n: torch.stack([job.start[n] for job in jobs]).to(device) for n in names}
        self._trained = [self._tensors[name].requires_grad_() for name in layout.trained]
        self._velocities = [torch.zeros_like(tensor) for tensor in self._trained]
        stored, labels = [job.records.stored for job in jobs], [job.records.labels for job in jobs]
        self._records = Records(torch.cat(stored), torch.cat(labels)).to(device)
        self._firsts = torch.tensor([0, *map(len, labels)]).cumsum(dim=0)[:-1].to(device)

    def train(self) -> None:
        jobs = self._jobs
        size = min(jobs[0].options.batch_size, max(len(job.records) for job in jobs))
        # Steps x models x rows. Each model runs through its own epochs, with no wait between them.
        batches = pad_sequence([_batches(job, size) for job in jobs], padding_value=_PADDING)
        steps = [-(-len(job.records) // size) for job in jobs]
        running = torch.ones(len(jobs), dtype=torch.bool, device=self._runtime.device)
        for step, rows in enumerate(batches.to(self._runtime.device)):
            self._step(rows, running & (rows[:, 0] != _PADDING))
            due = (job.probes_after(step % n + 1, n) for job, n in zip(jobs, steps, strict=True))
            limits = [j.stop_at_loss if d else -1.0 for j, d in zip(jobs, due, strict=True)]
            if any(limit != -1 for limit in limits):
                running &= ~(self._probe() <= torch.tensor(limits, device=running.device))
                if not running.any():
                    return

    def weights(self) -> list[Weights]:
        tensors = {name: tensor.detach().cpu() for name, tensor in self._tensors.items()}
        return [
            self._layout.tied(job.start | {name: each[n].clone() for name, each in tensors.items()})
            for n, job in enumerate(self._jobs)
        ]

    def _step(self, rows: torch.Tensor, moving: torch.Tensor) -> None:
        options = self._jobs[0].options
        self._network.train()
        with self._runtime.training_precision():
            sums, counts = self._losses(rows)
        loss = (sums / counts.clamp_min(1)).sum()
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_mul_(self._velocities, options.momentum)
            torch._foreach_add_(self._velocities, gradients)
            lengths = moving * -options.learning_rate
            for tensor, velocity in zip(self._trained, self._velocities, strict=True):
                tensor.addcmul_(velocity, lengths.view(-1, *[1] * (tensor.ndim - 1)))

    @torch.no_grad()
    def _probe(self) -> torch.Tensor:
        self._network.eval()
        places = [torch.arange(min(len(job.records), PROBE_SIZE)) for job in self._jobs]
        rows = pad_sequence(places, batch_first=True, padding_value=_PADDING)
        parts = rows.to(self._runtime.device).split(self._runtime.largest_batch, dim=1)
        sums, counts = zip(*map(self._losses, parts), strict=True)
        return torch.stack(sums).sum(dim=0) / torch.stack(counts).sum(dim=0)

    def _losses(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each model, the sum of the losses of its own rows, and their number."""
        real = rows != _PADDING
        batch = self._records[(rows.clamp_min(0) + self._firsts[:, None]).flatten()]
        forward = vmap(partial(functional_call, self._network))
        logits = forward(self._tensors, batch.inputs.unflatten(0, rows.shape))
        losses = task_of(self._network).losses(logits.flatten(0, 1).float(), batch.labels)
        return (losses.view(rows.shape) * real).sum(dim=1), real.sum(dim=1)


def _batches(job: Job, size: int) -> torch.Tensor:
    orders = torch.stack([job.order(epoch) for epoch in range(job.epochs)]).int()
    return nn.functional.pad(orders, (0, -len(job.records) % size), value=_PADDING).view(-1, size)
