"""Defences that keep a model from fitting its records closely."""

from dataclasses import dataclass

import torch
from torch import nn

from cia_cli.plugin import Safeguard

from . import DropoutOptions, WeightDecayOptions


@dataclass
class Dropout(Safeguard):
    """On the inputs of the dense layers, but never on the records themselves."""

    options: DropoutOptions

    def prepare(self, network: nn.Module) -> None:
        layers = [layer for layer in network.modules() if list(layer.parameters(recurse=False))]
        for layer in layers[1:]:
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(self._drop)

    def _drop(self, layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return nn.functional.dropout(inputs[0], self.options.rate, layer.training)


@dataclass
class WeightDecay(Safeguard):
    """An L2 penalty on every parameter, as the `weight_decay` of torch's SGD is."""

    options: WeightDecayOptions

    def adjust_gradients(self, network: nn.Module) -> None:
        for parameter in network.parameters():
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach(), alpha=self.options.strength)
