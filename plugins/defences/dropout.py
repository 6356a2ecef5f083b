"""Dropout on the inputs of the dense layers, but never on the records themselves."""

from dataclasses import dataclass

import torch
from torch import nn

from cia_cli.plugin import Safeguard

from . import DropoutOptions


@dataclass
class Dropout(Safeguard):
    options: DropoutOptions

    def prepare(self, network: nn.Module) -> None:
        layers = [layer for layer in network.modules() if list(layer.parameters(recurse=False))]
        for layer in layers[1:]:
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(self._drop)

    def _drop(self, layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return nn.functional.dropout(inputs[0], self.options.rate, layer.training)
