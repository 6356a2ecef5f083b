"""Tests a learner such as DP-SGD with gradients of our choosing (Nasr et al., arXiv 2302.07956)."""

import numpy as np
import torch
from torch import Tensor, nn

from cia_cli.base.arrays import Floats
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.models.architecture import TASK_TAG
from cia_cli.stats.intervals import proportion
from cia_cli.training.defences import Learner

_AT_ONCE, _STEPS, _EPOCHS_DRAWN = 200, 125, 20
# Far above any clipping norm.
_LENGTH = 1e3


class _Chosen(Task):
    """On a dense layer with one output, a record's gradient is its input."""

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs[:, 0]

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        raise NotImplementedError


def observed_gradients(learner: Learner, runtime: Runtime) -> tuple[Floats, Floats]:
    """What the learner's steps give along a direction with a canary, and along one without."""
    network = nn.Linear(2 * _AT_ONCE, 1, bias=False).to(runtime.device)
    vars(network)[TASK_TAG] = _Chosen()
    orders = torch.stack([torch.randperm(2 * _AT_ONCE) for _ in range(_STEPS)])
    every = Records(_LENGTH * torch.eye(2 * _AT_ONCE), torch.zeros(2 * _AT_ONCE, 1))
    every, seen = every.to(runtime.device), []
    for rows in orders[:, :_AT_ONCE].to(runtime.device):
        network.zero_grad()
        learner.backward(network, every[rows])
        assert network.weight.grad is not None
        seen.append(network.weight.grad[0].clone())
    present, absent = np.hsplit(torch.stack(seen).cpu().double().gather(1, orders).numpy(), 2)
    return present.ravel(), absent.ravel()


def sampling(learner: Learner, records: int, level: float) -> tuple[float, int]:
    """The share of the `records` that a batch holds at least, and the batches in an epoch."""
    sizes = [len(batch) for _ in range(_EPOCHS_DRAWN) for batch in learner.batches()]
    return proportion(sum(sizes), records * len(sizes), level).low, len(sizes) // _EPOCHS_DRAWN
