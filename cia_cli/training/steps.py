"""The gradient of one step of training. A batch that does not fit is summed over parts."""

import torch
from accelerate.utils.memory import clear_device_cache
from torch import nn

from cia_cli.base.batching import OutOfMemoryError, Peak, is_out_of_memory
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import MASK, Records, lengths_of
from cia_cli.models.checkpointing import checkpoint
from cia_cli.models.precision import loss_scale
from cia_cli.schema.profile import TrainingOptions
from cia_cli.tasks.catalogue import task_of
from cia_cli.training.defences import Learner

# More than usual networks hold for each number of their input: ResNet-50 holds 570 bytes.
_BYTES_A_NUMBER = 4096
# A token's activations are far below this share of a language model's weights.
_WEIGHTS_A_TOKEN = 1 / 16
# Enough records to spread what a pass takes once, such as a weight's gradient.
_SAMPLE = 8


def batch_loss(network: nn.Module, batch: Records) -> torch.Tensor:
    task = task_of(network)
    return task.losses(task.forward(network, batch).float(), batch.labels).mean()


class Steps:
    """Takes the gradients of a `network` on batches of `records`, within `room` bytes.

    Make it outside the block that seeds the training, since it may try the network out.
    """

    def __init__(
        self,
        network: nn.Module,
        records: Records,
        options: TrainingOptions,
        runtime: Runtime,
        learner: Learner | None = None,
        room: int | None = None,
    ) -> None:
        self._network, self._runtime, self._learner = network.train(), runtime, learner
        self._records, self.batch_size = records, min(options.batch_size, len(records)) or 1
        self._room = runtime.room_to_go_on if room is None else room
        self._trained = [each for each in network.parameters() if each.requires_grad]
        # The gradients, the optimiser's averages and its step, and the start that FedProx keeps.
        copies = (3 if options.optimiser == "sgd" else 4) + bool(options.proximal)
        self._held = copies * sum(each.nbytes for each in self._trained)
        self.spare = self._room - self._held
        """The bytes that are left for records and their passes."""
        self._unsplit = _why_unsplit(network, learner)
        self._is_checkpointed, self._scale = False, 1 if learner else loss_scale(network)
        self.part = self._largest_part()
        """The most records that go through the network at once. None: any batch does."""
        while self.part == 0:
            if not self._save_memory():
                raise self._too_much()
            self.part = self._largest_part()

    def backward(self, batch: Records) -> None:
        """Sets the network's gradients to those of the `batch`, which is on its device."""
        while True:
            size = min(self.part or len(batch), len(batch))
            self._network.zero_grad()
            try:
                return self._in_parts(batch, size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size > 1 and not self._unsplit:
                    self.part = size // 2
                elif not self._save_memory():
                    raise self._too_much() from error
            # Outside the handler, whose traceback keeps the failed part's tensors alive.
            clear_device_cache(garbage_collection=True)

    def side_by_side(self, most: int, besides: int) -> int:
        """How many such trainings fit at once, if each takes `besides` further bytes."""
        size, fixed = self.part or self.batch_size, self._held + besides
        if most * (fixed + size * self._generous_guess()) <= self._room // 2:
            return most
        count = min(size, _SAMPLE)
        if (peak := self._peak(count, self._room)) is None:
            return 1
        return min(max(self._room // 2 // (fixed + peak * size // count), 1), most)

    def _save_memory(self) -> bool:
        """Whether it could. That costs time, so it is for when the least of a batch is too much."""
        was, self._is_checkpointed = self._is_checkpointed, True
        return not was and checkpoint(self._network)

    def _in_parts(self, batch: Records, size: int) -> None:
        if size < len(batch):
            for part in batch.batches(size):
                self._add(part, len(part) / len(batch))
            if self._learner:
                self._learner.backward(self._network, batch[:0])
        elif self._learner:
            self._learner.backward(self._network, batch)
        else:
            self._add(batch, 1)
        if self._scale != 1:
            torch._foreach_div_([t.grad for t in self._trained if t.grad is not None], self._scale)

    def _add(self, part: Records, share: float) -> None:
        if self._learner and self._learner.accumulate:
            self._learner.accumulate(self._network, part)
            return
        with self._runtime.training_precision():
            loss = batch_loss(self._network, part)
        (loss if share * self._scale == 1 else loss * (share * self._scale)).backward()

    def _largest_part(self) -> int | None:
        """0 if not even the least fits. Parts get half of the room, and the least gets all."""
        room, size = self.spare, self.batch_size
        if not len(self._records) or size * self._generous_guess() <= room // 2:
            return None
        if self._unsplit:
            return None if self._doubled(min(2, size), room) is None else 0
        if (part := self._doubled(1, room // 2)) == 0 and self._peak(1, room) is not None:
            return 1
        return part

    def _doubled(self, count: int, room: int) -> int | None:
        """Tries ever more records. None once a whole batch must fit, or else the most that did."""
        fitted, size = 0, self.batch_size
        while (peak := self._peak(count, room)) is not None:
            if peak * size <= room * count:
                return None
            fitted, count = count, min(2 * count, size)
        return fitted

    def _generous_guess(self) -> int:
        """The bytes of one record's pass. Where even those fit, nothing needs to be measured."""
        weights = sum(each.nbytes for each in self._network.parameters())
        one = self._records[:1]
        inputs = one.inputs, *one.fields.values()
        tokens = 0 if inputs[0].is_floating_point() else inputs[0].numel()
        numbers = sum(each.numel() for each in inputs)
        return int(numbers * _BYTES_A_NUMBER + (1 + tokens * _WEIGHTS_A_TOKEN) * weights)

    def _peak(self, count: int, limit: int) -> int | None:
        """The bytes of a pass over the `count` longest records. None if over the `limit`."""
        if limit <= 0:
            return None
        # The pass runs on copies of the buffers, so that it leaves no statistics behind.
        buffers = {layer: dict(layer._buffers) for layer in self._network.modules()}
        for layer, own in buffers.items():
            layer._buffers.update({n: each.clone() for n, each in own.items() if each is not None})
        try:
            batch = _longest(self._records, count).to(self._runtime.device)
            for each in self._trained:
                each.grad = torch.zeros_like(each)
            with self._runtime.seeded(0), torch.enable_grad(), Peak(limit) as peak:
                self._add(batch, 1)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        finally:
            self._network.zero_grad()
            for layer, own in buffers.items():
                layer._buffers.update(own)
        return int(peak.bytes)

    def _too_much(self) -> OutOfMemoryError:
        memory = f"the {self._room / 1e9:.2g} GB of memory that are left"
        more = "Free some memory, raise runtime.memory_gb if you set it, or"
        if self._unsplit and self.batch_size > 1:
            return OutOfMemoryError(
                f"Training on a batch of {self.batch_size} does not fit in {memory}, and the "
                f"batch cannot be split: {self._unsplit}.",
                f"{more} lower training.batch_size.",
            )
        return OutOfMemoryError(
            f"Training on even one record does not fit in {memory}.",
            f"{more} use shorter texts, smaller pictures or a smaller model. --lora-rank and "
            "training.train_only train fewer weights, which takes less too.",
        )


def _why_unsplit(network: nn.Module, learner: Learner | None) -> str | None:
    norms = (m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if any(layer.training or layer.running_mean is None for layer in norms):
        return "BatchNorm takes its statistics from the whole batch"
    if learner and not learner.accumulate:
        return "the defence or attacker that takes the gradients needs the whole batch"
    return None


def _longest(records: Records, count: int) -> Records:
    mask = records.fields.get(MASK)
    if mask is None or mask.ndim != 2:
        return records[:count]
    return records[lengths_of(mask).argsort(descending=True, stable=True)[:count]]
