"""One batch's gradient at a time, thousands of times over, on a network that is built once."""

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.models.architecture import build
from cia_cli.schema.manifest import Architecture
from cia_cli.training.plain import batch_loss
from cia_cli.training.recipe import Recipe
from cia_cli.training.safeguard import Learner


class SingleBatch:
    def __init__(self, architecture: Architecture, recipe: Recipe, runtime: Runtime) -> None:
        self._architecture, self._recipe, self._runtime = architecture, recipe, runtime
        self._safeguards = recipe.defences.safeguards
        self._network: nn.Module | None = None
        self._loaded: Weights | None = None

    def gradient(
        self, model: Weights, batch: Records, seed: int | bytes, learner: Learner | None = None
    ) -> tuple[Weights, Weights]:
        """The gradient of each trainable tensor, and the buffers as that batch leaves them."""
        network = self._at(model)
        network.zero_grad()
        with self._runtime.seeded(seed):
            batch = self._recipe.augmented(batch.to(self._runtime.device))
            if learner:
                learner.backward(network, batch)
            else:
                batch_loss(network, batch).backward()
            for safeguard in self._safeguards:
                safeguard.adjust_gradients(network)
        gradient = {
            name: torch.zeros(each.shape) if each.grad is None else each.grad.to_dense().cpu()
            for name, each in network.named_parameters()
            if each.requires_grad
        }
        buffers = {
            n: each.to("cpu", copy=True) for n, each in network.named_buffers() if n in model
        }
        self._loaded = None if buffers else model
        return {name: each.contiguous() for name, each in gradient.items()}, buffers

    def _at(self, model: Weights) -> nn.Module:
        if self._network is None:
            self._network = build(self._architecture, model, self._runtime)
            for safeguard in self._safeguards:
                safeguard.prepare(self._network)
            self._network.train()
        elif model is not self._loaded:
            self._network.load_state_dict(model)
        return self._network
