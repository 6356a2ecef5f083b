"""A network's trained tensors, layer by layer, and each layer's as one matrix."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True, eq=False)
class Layer:
    module: nn.Module
    tensors: dict[str, nn.Parameter]
    """By their names in the state dict. A tied one belongs to the first layer that has it."""

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    @property
    def is_whole(self) -> bool:
        """Whether it has a weight and perhaps a bias, and trains them as its own."""
        own = [name for name, _ in self.module.named_parameters()]
        return own in (["weight"], ["weight", "bias"]) and len(own) == len(self.tensors)

    def matrix(self, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Outputs x inputs with the bias last, as its gradients are laid out. Or else one row."""
        tensors = [values[name] for name in self.tensors]
        if not (self.is_whole and type(self.module) in (nn.Linear, nn.Conv2d)):
            return torch.cat([tensor.flatten() for tensor in tensors])[None]
        matrix = tensors[0].movedim(1, -1).flatten(1)
        return torch.cat([matrix, tensors[1][:, None]], dim=1) if tensors[1:] else matrix


def layers_of(network: nn.Module) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for name, tensor in network.named_parameters():
        if tensor.requires_grad:
            home = name.rpartition(".")[0]
            layers.setdefault(home, Layer(network.get_submodule(home), {})).tensors[name] = tensor
    return layers
