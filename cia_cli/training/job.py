"""One model to train, as every path of `train_many` takes it."""

from dataclasses import dataclass, field

import torch

from cia_cli.base.hashing import derive_rng
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.schema.profile import TrainingOptions
from cia_cli.training.safeguard import Learner, Safeguard

PROBE_SIZE = 1000
_PROBES_PER_EPOCH = 4


@dataclass(frozen=True)
class Job:
    """Train `start` on `records` with a fresh optimiser."""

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

    def order(self, epoch: int) -> torch.Tensor:
        rng = derive_rng(self.seed, "order", epoch)
        return torch.from_numpy(rng.permutation(len(self.records)))

    def probes_after(self, step: int, steps: int) -> bool:
        """`step` counts from 1 in an epoch of `steps`."""
        return self.stop_at_loss is not None and step % max(steps // _PROBES_PER_EPOCH, 1) == 0
