"""The layer that a malicious server puts in front of a model (Fowl et al., arXiv 2110.13057)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cia_cli.core.weights import Weights

_MODEL = "model."
IMPRINT_TENSORS = ("imprint.weight", "imprint.bias", "gain")


@dataclass(frozen=True, eq=False)
class Imprint:
    """A dense layer on the flattened input. `gain` times its rows' mean ReLU is added to that."""

    weight: torch.Tensor
    """Rows x the input's entries."""
    bias: torch.Tensor
    """One for each row."""
    gain: float

    def before(self, model: Weights) -> Weights:
        """The weights of that `model` with this layer in front."""
        tensors = self.weight, self.bias, torch.tensor(float(self.gain))
        own = dict(zip(IMPRINT_TENSORS, tensors, strict=True))
        return own | {_MODEL + name: tensor for name, tensor in model.items()}


class Imprinted(nn.Module):
    """Every row gets the same error from a record, since only their mean goes on."""

    gain: torch.Tensor

    def __init__(self, model: nn.Module, input_shape: tuple[int, ...], rows: int) -> None:
        super().__init__()
        self.imprint = nn.Linear(math.prod(input_shape), rows, device="meta")
        self.register_buffer("gain", torch.zeros(()))
        self.model = model

    def forward(self, inputs: torch.Tensor) -> Any:
        shift = self.gain * self.imprint(inputs.flatten(1)).relu().mean(dim=1)
        return self.model(inputs + shift.view(-1, *[1] * (inputs.ndim - 1)))


def behind(weights: Weights) -> Weights:
    """Those of the model itself."""
    return {n.removeprefix(_MODEL): each for n, each in weights.items() if n.startswith(_MODEL)}
