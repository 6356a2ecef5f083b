"""What a reconstruction attack is handed."""

from dataclasses import dataclass

from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.task import Task
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.schema.manifest import Architecture
from cia_cli.threat.adversary import FederatedAdversary


@dataclass(frozen=True, kw_only=True)
class ReconstructionContext(FederatedAdversary):
    """One update, with what the server knows of how it came about."""

    task: Task
    start: Weights
    """The model that the clients got."""
    change: Weights
    """For each trained tensor: the start less what came back. It is empty for `tamper`."""
    count: int
    """The records behind the change."""
    steps: int
    """The steps of training that a client took."""
    reach: float
    """The change that SGD would make of a constant mean gradient of 1."""
    categories: tuple[slice, ...]
    """The stretches of a table's inputs in which one entry is 1, and the others are 0."""
    _architecture: Architecture
    _runtime: Runtime
    _attack_seed: int

    def network(self, weights: Weights) -> nn.Module:
        """The model with a copy of those `weights`, on the device, in evaluation mode."""
        return build(self._architecture, weights, self._runtime)
