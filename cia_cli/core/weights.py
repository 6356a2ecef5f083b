"""A model's tensors, by name."""

import torch

Weights = dict[str, torch.Tensor]
"""A state dict on the CPU."""


def size_in_bytes(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def is_finite(weights: Weights) -> bool:
    # An attention mask of minus infinity is a buffer like any other.
    return not any((tensor.isnan() | tensor.isposinf()).any() for tensor in weights.values())
