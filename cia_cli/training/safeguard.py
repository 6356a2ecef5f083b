"""The points at which a defence can change training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from cia_cli.core.records import Records
from cia_cli.schema.documents.defences import Guarantee


@dataclass(frozen=True)
class Workload:
    """All that one client does in a run: `epochs` over its `records`, `batch_size` at a time."""

    records: int
    batch_size: int
    epochs: int


@dataclass(frozen=True)
class Learner:
    """Replaces the way in which a client draws batches and takes gradients."""

    batches: Callable[[], Sequence[torch.Tensor]]
    """The rows of each batch of one epoch."""
    backward: Callable[[nn.Module, Records], None]
    """Fills in the network's gradients."""
    guarantee: Guarantee | None = None
    """What this gives the client's records over its whole workload."""


class Safeguard:
    """Does nothing. A defence overrides what it needs, and draws from torch's global generator.

    `network` is the client's model, and `workload` all its training.
    A `change` is a model minus the round's starting model, as one vector. Return a new vector,
    or the same one untouched.
    """

    def prepare(self, network: nn.Module) -> None:
        """At the client, before it trains."""

    def learner(self, workload: Workload) -> Learner | None:
        """Only one of a run's defences may give one."""
        return None

    def adjust_gradients(self, network: nn.Module) -> None:
        """At the client, before each step."""

    def send(self, change: torch.Tensor) -> torch.Tensor:
        """At the client, on its update. The server sees only what this returns."""
        return change

    def receive(self, change: torch.Tensor) -> torch.Tensor:
        """At the server, on each update that it has seen."""
        return change

    def release(self, change: torch.Tensor, largest_share: float) -> torch.Tensor:
        """At the server, on the mean, in which no client weighs more than `largest_share`."""
        return change
