"""The recipe: all that a client does. Clients, shadow models and rehearsals are jobs by it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from cia_cli.base.hashing import derive_rng
from cia_cli.base.references import source_of
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.schema.profile import TrainingOptions
from cia_cli.training.augmentation import AUGMENT_FLAG, augmented
from cia_cli.training.defences import Defences, Learner, Safeguard
from cia_cli.training.outline import rate_factor

PROBE_SIZE = 1000
_PROBES_PER_EPOCH = 4


@dataclass(frozen=True)
class Recipe:
    options: TrainingOptions
    """The keys under `training`."""
    rounds: int = 1
    """How many the schedule is spread over."""
    defences: Defences = field(default_factory=Defences)
    """`defences.uses` has the name and the options of each."""
    declared: bool = True
    """False for a recorded run of which the user has said nothing. The rest is then a guess."""

    def in_round(self, number: int) -> TrainingOptions:
        """The options, with the learning rate of the round of that `number`, counting from 1."""
        if self.options.schedule == "constant":
            return self.options
        rate = self.options.learning_rate * rate_factor(self.options, number, self.rounds)
        return self.options.model_copy(update={"learning_rate": rate, "schedule": "constant"})

    def augmented(self, batch: Records) -> Records:
        """One random view of each record of the `batch`, drawn from torch's global generator."""
        return augmented(self.options.augment, batch)

    @property
    def identity(self) -> object:
        """For cache keys."""
        code = source_of(self.options.augment, AUGMENT_FLAG)
        return self.options, self.rounds, self.defences.uses, code


def optimiser_for(
    tensors: Iterable[Tensor], options: TrainingOptions, runtime: Runtime
) -> Optimizer:
    kind = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW}[options.optimiser]
    given = {"momentum": options.momentum} if options.optimiser == "sgd" else {}
    given |= {} if options.weight_decay is None else {"weight_decay": options.weight_decay}
    # On a GPU, torch's default already steps all the tensors together.
    fused = None if runtime.accelerated else True
    return cast(Optimizer, kind(tensors, options.learning_rate, fused=fused, **given))


def proximal_pull(tensors: Iterable[Tensor], options: TrainingOptions) -> Callable[[], None]:
    """FedProx (Li et al., arXiv 1812.06127) adds mu/2 |w - start|^2 to the loss.

    The function that is returned adds the gradient of that. `start` is the `tensors` as they are.
    """
    starts = {t: t.detach().clone() for t in tensors if options.proximal and t.requires_grad}

    @torch.no_grad()
    def pull() -> None:
        if gradients := {each: each.grad for each in starts if each.grad is not None}:
            distances = torch._foreach_sub(list(gradients), [starts[each] for each in gradients])
            torch._foreach_add_(list(gradients.values()), distances, alpha=options.proximal)

    return pull


@dataclass(frozen=True)
class Job:
    """One model for `train_many`: train `start` on `records` with a fresh optimiser."""

    start: Weights
    records: Records
    options: TrainingOptions
    epochs: int
    seed: int
    stop_at_loss: float | None = None
    """Stop early once the mean loss on the first `PROBE_SIZE` records is this low."""
    safeguards: tuple[Safeguard, ...] = ()
    learner: Learner | None = None
    keeps_state: bool = False
    """Whether its learner remembers something, so that it must train in this process."""
    noise_seed: int | bytes | None = field(default=None, repr=False)
    """Seeds the global generators in place of `seed`, which still decides the records' order."""

    @property
    def global_seed(self) -> int | bytes:
        return self.seed if self.noise_seed is None else self.noise_seed

    def order(self, epoch: int) -> torch.Tensor:
        rng = derive_rng(self.seed, "order", epoch)
        return torch.from_numpy(rng.permutation(len(self.records)))

    def probes_after(self, step: int, steps: int) -> bool:
        """`step` counts from 1 in an epoch of `steps`."""
        return self.stop_at_loss is not None and step % max(steps // _PROBES_PER_EPOCH, 1) == 0
