"""The active attacker (Melis et al., arXiv 1805.04049).

It hangs a private head for the property on the model's last features, and sends the gradient of
(1 - a) x the main loss + a x the property's. The shared model so learns to tell the property.

Departure: the paper's formula gives a to the main loss. Its experiments do as we do.
"""

import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.core.records import Records
from cia_cli.schema.profile import TrainingOptions
from cia_cli.training.plain import batch_loss
from cia_cli.training.safeguard import Learner


class ActiveAttacker:
    """Its records take turns: those at even places have the property, and the others lack it."""

    def __init__(self, weight: float, options: TrainingOptions, records: int) -> None:
        self._weight, self._options, self._records = weight, options, records
        self._head: nn.Linear | None = None

    def learner(self) -> Learner:
        even = max(self._options.batch_size // 2 * 2, 2)
        return Learner(lambda: torch.arange(self._records).split(even), self._backward)

    def _backward(self, network: nn.Module, batch: Records) -> None:
        dense = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        if not dense:
            raise InputError(
                "The active attack needs a model that ends in a dense layer.", "Leave out --active."
            )
        seen: list[torch.Tensor] = []
        with dense[-1].register_forward_pre_hook(lambda layer, given: seen.append(given[0])):
            main = batch_loss(network, batch)
        features = seen[-1].flatten(1)
        head = self._head = self._head or nn.Linear(features.shape[1], 2).to(features.device)
        has_property = 1 - torch.arange(len(batch), device=features.device) % 2
        secret = nn.functional.cross_entropy(head(features), has_property)
        head.zero_grad()
        ((1 - self._weight) * main + self._weight * secret).backward()
        with torch.no_grad():
            for parameter in head.parameters():
                assert parameter.grad is not None
                parameter.sub_(parameter.grad, alpha=self._options.learning_rate)
