"""Trains many models at once: their tensors are stacked, and one `vmap` steps them all.

The records of all lie on the device. A batch that is short is padded with rows that weigh nothing.
The optimisers treat each entry on its own, so one of them serves the whole stack. A model's
weights are put aside when it has finished, and what becomes of it afterwards is not used.
"""

import pickle
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice, zip_longest

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.utils.rnn import pad_sequence

from cia_cli.base.batching import Batcher, OutOfMemoryError
from cia_cli.base.references import is_reference
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights, size_in_bytes
from cia_cli.models.architecture import build, skeleton
from cia_cli.models.layout import Layout
from cia_cli.schema.manifest import Architecture
from cia_cli.tasks.catalogue import task_named, task_of
from cia_cli.training.augmentation import augmented
from cia_cli.training.defences import Defences
from cia_cli.training.recipe import PROBE_SIZE, Job, optimiser_for, proximal_pull
from cia_cli.training.steps import Steps, batch_loss

_PADDING = -1
# Each copy waits for the device, so the rows of this many steps go in one.
_STEPS_AT_ONCE = 128
_TRIED_RECORDS = 4
# Of a gradient's length. Rounding stays far below it.
_TOLERANCE = 1e-3
# An option that is not named here takes the plain path.
_KNOWN = {
    *("local_epochs", "batch_size", "learning_rate", "momentum", "schedule", "train_only"),
    *("optimiser", "weight_decay", "proximal", "augment"),
}


def train_stacked(
    architecture: Architecture, jobs: Sequence[Job], runtime: Runtime
) -> list[Weights] | None:
    """None if they cannot be stacked, or if the memory holds only one at a time."""
    layout = Layout.of(architecture)
    if not _are_stackable(architecture, layout, jobs):
        return None
    network = build(architecture, jobs[0].start, runtime)
    if (width := _width(network, jobs, runtime)) < 2:
        return None

    def train(some: slice) -> list[Weights]:
        return _Stack(network, layout, jobs[some], runtime).trained()

    with warnings.catch_warnings():
        # vmap then loops over the models, as the plain path would.
        warnings.filterwarnings("ignore", "There is a performance drop")
        if not _steps_as_alone(network, layout, jobs[0], runtime):
            return None
        try:
            stacks = Batcher(width, "model", remedy="").each("training", len(jobs), train)
            return list(chain.from_iterable(stacks))
        except (OutOfMemoryError, RuntimeError):
            # Not even one model fits, or a kernel has no version for so large a stack.
            return None


def _are_stackable(architecture: Architecture, layout: Layout, jobs: Sequence[Job]) -> bool:
    options, network = jobs[0].options, skeleton(architecture)
    if layout.has_statistics or type(task_named(architecture.task)).forward is not Task.forward:
        return False
    # Under vmap, only the first model's row for padding would stay as it is.
    if any(getattr(layer, "padding_idx", None) is not None for layer in network.modules()):
        return False
    if not options.model_dump().keys() <= _KNOWN or is_reference(options.augment):
        return False
    return all(
        job.options == options
        and len(job.records) * job.epochs > 0
        and not (job.learner or job.records.fields)
        and not Defences(safeguards=job.safeguards).act_in("prepare", "adjust_gradients")
        for job in jobs
    )


def _width(network: nn.Module, jobs: Sequence[Job], runtime: Runtime) -> int:
    """How many of the models the budget holds."""
    job = max(jobs, key=lambda job: len(job.records))
    steps = Steps(network, job.records, job.options, runtime)
    # The weights in training and those put aside, and the records with their views.
    besides = 2 * (size_in_bytes(job.start) + job.records.nbytes)
    return 1 if steps.part else steps.side_by_side(len(jobs), besides)


def _steps_as_alone(network: nn.Module, layout: Layout, job: Job, runtime: Runtime) -> bool:
    """Whether a padded batch gives the second model of a stack the gradient that it has alone.

    It does not if the `network` mixes records, keeps statistics or draws random numbers, as
    dropout does. `vmap` also refuses code that looks at a tensor's values.
    """
    job = replace(job, records=job.records[:_TRIED_RECORDS])
    rows = nn.functional.pad(torch.arange(len(job.records)), (0, _TRIED_RECORDS), value=_PADDING)
    buffers, generators = [buffer.clone() for buffer in network.buffers()], _generators()
    try:
        stack = _Stack(network, layout, [job, job], runtime)
        stack.probe()
        stack.loss(stack.records, rows.repeat(2, 1).to(runtime.device)).backward()
    except Exception:  # A user's model can fail in any way. The plain path reports a real fault.
        return False
    batch_loss(network, job.records.to(runtime.device)).backward()
    alone = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    stacked = {name: t.grad[1] for name, t in stack.tensors.items() if t.grad is not None}
    network.zero_grad()
    is_pure = generators == _generators() and all(map(torch.equal, buffers, network.buffers()))
    if not is_pure or alone.keys() != stacked.keys():
        return False
    error = nn.utils.get_total_norm([stacked[name] - alone[name] for name in alone])
    return bool(error <= _TOLERANCE * nn.utils.get_total_norm(alone.values()))


def _generators() -> bytes:
    """The states of those that `vmap` does not watch."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _Stack:
    def __init__(
        self, network: nn.Module, layout: Layout, jobs: Sequence[Job], runtime: Runtime
    ) -> None:
        self._network, self._layout, self._jobs, self._runtime = network, layout, jobs, runtime
        device, names = runtime.device, (n for n in jobs[0].start if n not in layout.aliases)
        self.tensors = {n: _stacked([job.start[n] for job in jobs], device) for n in names}
        self._trained = {name: self.tensors[name].requires_grad_() for name in layout.trained}
        each = [job.records.to(device) for job in jobs]
        stored, labels = [own.stored for own in each], [own.labels for own in each]
        self.records = Records(torch.cat(stored), torch.cat(labels))
        self._bounds = list(accumulate(map(len, labels), initial=0))
        self._firsts = torch.tensor(self._bounds[:-1], device=device)
        self._size = min(jobs[0].options.batch_size, max(map(len, labels)))

    def trained(self) -> list[Weights]:
        jobs, options, runtime = self._jobs, self._jobs[0].options, self._runtime
        optimiser = optimiser_for(self._trained.values(), options, runtime)
        pull = proximal_pull(self._trained.values(), options)
        kept = {name: torch.empty_like(tensor) for name, tensor in self._trained.items()}
        # By place, the steps in an epoch. Each model runs through its epochs with no wait.
        running = {place: -(-len(job.records) // self._size) for place, job in enumerate(jobs)}
        shown, epochs = self._views()
        for step, rows in enumerate(self._batches(), start=1):
            for place in epochs.keys() & running.keys():
                if (step - 1) % running[place] == 0:
                    next(epochs[place])
            optimiser.zero_grad()
            with runtime.training_precision():
                loss = self.loss(shown, rows)
            loss.backward()
            pull()
            optimiser.step()
            if not (finished := self._finished(step, running)):
                continue
            places = torch.tensor(finished, device=runtime.device)
            for name, tensor in self._trained.items():
                kept[name][places] = tensor.detach()[places]
            if not (running := {p: steps for p, steps in running.items() if p not in finished}):
                break
        kept = {name: tensor.cpu() for name, tensor in kept.items()}
        return [
            self._layout.tied(job.start | {name: each[n].clone() for name, each in kept.items()})
            for n, job in enumerate(jobs)
        ]

    def _views(self) -> tuple[Records, dict[int, Iterator[None]]]:
        """The records to train on, and by place what renews their views for the next epoch."""
        if self._jobs[0].options.augment == "none":
            return self.records, {}
        shown = Records(self.records.stored.clone(), self.records.labels.clone())
        return shown, {place: self._renewed(shown, place) for place in range(len(self._jobs))}

    def _renewed(self, shown: Records, place: int) -> Iterator[None]:
        """A job's views come from its own seed, and in its own order, as on the plain path."""
        job = self._jobs[place]
        with self._runtime.seeded(job.global_seed):
            state = torch.get_rng_state()
        for order in map(job.order, range(job.epochs)):
            rows = (order + self._bounds[place]).to(self._runtime.device)
            with torch.random.fork_rng([]):
                torch.set_rng_state(state)
                views = augmented(job.options.augment, self.records[rows])
                state = torch.get_rng_state()
            shown.stored[rows], shown.labels[rows] = views.stored, views.labels
            del views  # It would stay alive for the whole epoch.
            yield

    def _batches(self) -> Iterator[Tensor]:
        """For each step, models x rows."""
        streams = [_rows_of(job, self._size) for job in self._jobs]
        none = torch.full((self._size,), _PADDING)
        steps = (torch.stack(rows) for rows in zip_longest(*streams, fillvalue=none))
        while some := list(islice(steps, _STEPS_AT_ONCE)):
            yield from torch.stack(some).to(self._runtime.device)

    def _finished(self, step: int, running: dict[int, int]) -> list[int]:
        jobs = self._jobs
        due = [p for p, n in running.items() if jobs[p].probes_after((step - 1) % n + 1, n)]
        losses = self.probe().tolist() if due else []
        fitted = {place for place in due if losses[place] <= jobs[place].stop_at_loss}
        return [p for p, steps in running.items() if p in fitted or step == steps * jobs[p].epochs]

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Each model's mean loss on its first records."""
        self._network.eval()
        places = [torch.arange(min(len(job.records), PROBE_SIZE)) for job in self._jobs]
        rows = pad_sequence(places, batch_first=True, padding_value=_PADDING)
        # With nothing kept for a backward pass, two batches take no more memory than a step.
        parts = rows.to(self._runtime.device).split(2 * self._size, dim=1)
        sums, counts = zip(*(self._losses(self.records, part) for part in parts), strict=True)
        return torch.stack(sums).sum(dim=0) / torch.stack(counts).sum(dim=0)

    def loss(self, records: Records, rows: Tensor) -> Tensor:
        self._network.train()
        sums, counts = self._losses(records, rows)
        return (sums / counts.clamp_min(1)).sum()

    def _losses(self, records: Records, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For each model, the sum of the losses of its own rows, and their number."""
        real = rows != _PADDING
        batch = records[(rows.clamp_min(0) + self._firsts[:, None]).flatten()]
        forward = vmap(partial(functional_call, self._network))
        logits = forward(self.tensors, batch.inputs.unflatten(0, rows.shape))
        losses = task_of(self._network).losses(logits.flatten(0, 1).float(), batch.labels)
        return (losses.view(rows.shape) * real).sum(dim=1), real.sum(dim=1)


def _stacked(tensors: list[Tensor], device: torch.device) -> Tensor:
    """The clients of a round have one start, which is moved once."""
    if all(each is tensors[0] for each in tensors):
        return torch.stack([tensors[0].to(device)] * len(tensors))
    return torch.stack(tensors).to(device)


def _rows_of(job: Job, size: int) -> Iterator[Tensor]:
    for order in map(job.order, range(job.epochs)):
        yield from nn.functional.pad(order, (0, -len(order) % size), value=_PADDING).view(-1, size)
