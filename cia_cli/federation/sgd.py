"""Synchronised SGD (Melis et al., arXiv 1805.04049, algorithm 1).

In each round every participant sends the gradient of one batch, and the server steps along their
sum. Momentum is the server's. Defences act on a gradient times the learning rate, as on a change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from cia_cli.base.progress import Listener, silent
from cia_cli.core.records import Records
from cia_cli.core.stream import Update, held
from cia_cli.core.weights import Weights
from cia_cli.federation.protocol import Federation, weighted_mean
from cia_cli.training.single_batch import SingleBatch


@dataclass(frozen=True)
class _Gradient(Update):
    buffers: Weights | None = None
    """BatchNorm's statistics go to the server beside the gradient."""


class SynchronisedSgd(Federation):
    def updates(
        self,
        start: Weights,
        number: int,
        work: Sequence[tuple[str, Records]],
        listener: Listener = silent,
    ) -> Iterator[Update]:
        rate = self.recipe.in_round(number).learning_rate
        for client, batch in work:
            seed = self.local_seed(number, client)
            gradient, buffers = self._batch.gradient(start, batch, seed, self.learner(client))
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

    @cached_property
    def _batch(self) -> SingleBatch:
        return SingleBatch(self.architecture, self.recipe, self.runtime)


def _scaled(tensors: Weights, factor: float) -> Weights:
    return {name: tensor * factor for name, tensor in tensors.items()}


def _zeros(like: Weights) -> Weights:
    return {name: torch.zeros(()).expand_as(tensor) for name, tensor in like.items()}
