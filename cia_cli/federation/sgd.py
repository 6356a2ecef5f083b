"""Synchronised SGD (Melis et al., arXiv 1805.04049, algorithm 1).

In each round every participant sends the gradient of one batch, and the server steps along their
sum. Momentum is the server's. Defences act on a gradient times the learning rate, as on a change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from cia_cli.base.progress import Listener, silent
from cia_cli.core.records import Records
from cia_cli.core.stream import Update, held
from cia_cli.core.weights import Weights
from cia_cli.federation.protocol import Federation, Work, weighted_mean
from cia_cli.models.architecture import build
from cia_cli.training.steps import Steps


@dataclass(frozen=True)
class _Gradient(Update):
    buffers: Weights | None = None
    """BatchNorm's statistics go to the server beside the gradient."""


class SynchronisedSgd(Federation):
    # A network is built once, and then takes thousands of gradients.
    _network: nn.Module | None = None
    _loaded: Weights | None = None

    def updates(
        self, start: Weights, number: int, work: Work, listener: Listener = silent
    ) -> Iterator[Update]:
        rate = self.recipe.in_round(number).learning_rate
        for client, batch in work:
            gradient, buffers = self._gradient(start, number, client, batch)
            if self.defences.safeguards:
                sent = self.sent(_zeros(gradient), number, client, _scaled(gradient, -rate))
                gradient = _scaled(sent, -1 / rate)
            # The size of a Poisson batch tells who might be in it, and no accountant covers that.
            private = client in self.defences.learners
            count = self.recipe.options.batch_size if private else len(batch)
            yield _Gradient(client, count, held(gradient), "gradient", self.stage, buffers)

    def aggregate(
        self, start: Weights, number: int, updates: Sequence[Update], before: Weights | None = None
    ) -> Weights:
        evenly, rate = [1] * len(updates), self.recipe.in_round(number).learning_rate
        changes = (_scaled(update.load(), -rate) for update in updates)
        mean = self.defended_mean(_zeros(updates[0].load()), number, changes, evenly)
        result = {name: start[name].add(mean[name], alpha=len(updates)) for name in mean}
        if before and (momentum := self.recipe.options.momentum):
            for name, tensor in result.items():
                tensor.add_(start[name] - before[name], alpha=momentum)
        buffers = weighted_mean((getattr(update, "buffers", {}) for update in updates), evenly)
        return self.layout.tied(start | buffers | result)

    def _gradient(
        self, model: Weights, number: int, client: str, batch: Records
    ) -> tuple[Weights, Weights]:
        """The gradient of each trainable tensor, and the buffers as that batch leaves them."""
        network = self._at(model)
        steps = self._steps_for(network, client, batch)
        with self.runtime.seeded(self.local_seed(number, client)):
            steps.backward(self.recipe.augmented(batch.to(self.runtime.device)))
            for safeguard in self.defences.safeguards:
                safeguard.adjust_gradients(network)
        gradient = {
            name: torch.zeros(each.shape) if each.grad is None else each.grad.to_dense().cpu()
            for name, each in network.named_parameters()
            if each.requires_grad
        }
        sent = ((name, each) for name, each in network.named_buffers() if name in model)
        buffers = {name: each.to("cpu", copy=True) for name, each in sent}
        self._loaded = None if buffers else model
        return {name: each.contiguous() for name, each in gradient.items()}, buffers

    def _steps_for(self, network: nn.Module, client: str, batch: Records) -> Steps:
        """Made anew only for a larger batch than any before, since that may measure memory."""
        options, learner = self.recipe.options, self.learner(client)
        steps = self._steps.get(key := client if learner else None)
        if steps is None or steps.batch_size < min(len(batch), options.batch_size):
            # Attacks read these gradients themselves, so they stay in float32.
            exact = self.runtime.options.model_copy(update={"bfloat16": False})
            runtime = replace(self.runtime, options=exact)
            steps = self._steps[key] = Steps(network, batch, options, runtime, learner)
        return steps

    @cached_property
    def _steps(self) -> dict[str | None, Steps]:
        return {}

    def _at(self, model: Weights) -> nn.Module:
        if self._network is None:
            self._network = build(self.architecture, model, self.runtime)
            for safeguard in self.defences.safeguards:
                safeguard.prepare(self._network)
            self._network.train()
        elif model is not self._loaded:
            self._network.load_state_dict(model)
        return self._network


def _scaled(tensors: Weights, factor: float) -> Weights:
    return {name: tensor * factor for name, tensor in tensors.items()}


def _zeros(like: Weights) -> Weights:
    return {name: torch.zeros(()).expand_as(tensor) for name, tensor in like.items()}
