"""Dense layers. Every axis of the input but the last counts records or positions."""

from typing import Any

import torch
from torch import nn

from cia_cli.signals.factors import Factors
from cia_cli.signals.rules.registry import layer_rule
from cia_cli.signals.tap import Folding, Tap, summed_errors


@layer_rule(nn.Linear)
def linear(layer: nn.Linear, tap: Tap, input: torch.Tensor) -> torch.Tensor:
    return tap.linear(input, layer.weight, layer.bias)


@layer_rule("transformers.pytorch_utils.Conv1D")
def transposed_linear(layer: Any, tap: Tap, x: torch.Tensor) -> torch.Tensor:
    """GPT-2's dense layer, which stores its weight as inputs x outputs."""
    outputs: torch.Tensor = type(layer).forward(layer, x)
    tap.note(layer.weight, x, outputs, Factors, folding=Folding(order=(1, 0)))
    tap.note(layer.bias, x, outputs, summed_errors)
    return outputs
