"""Copies of a user's weights, in whatever form their training or their files hold them."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from cia_cli.core.weights import Weights
from cia_cli.models.saved import read_weights

__all__ = ["Decoded", "ModelLike", "as_weights", "read_weights"]

ModelLike = nn.Module | Mapping[str, Any] | Iterable[Any]
"""A module, a state dict of tensors or arrays, or a list of them in the state dict's order.

A dict or a list may hold only the part that is federated.
"""


class Decoded(UserDict[str, Any]):
    """A server's tensors, decoded on use, so that a failure happens inside the recorder's guard."""

    def __init__(self, decode: Callable[[Any], Any], encoded: Any) -> None:
        self._decode, self.data = decode, encoded

    def __getitem__(self, name: str) -> Any:
        return self._decode(self.data[name])


def as_weights(model: ModelLike) -> Weights:
    if isinstance(model, nn.Module):
        model = model.state_dict()
    items = model.items() if isinstance(model, Mapping) else enumerate(model)
    if not (weights := {str(name): _copy(value) for name, value in items}):
        raise ValueError("the model has no tensors")
    return weights


def _copy(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
    array = np.array(value, order="C")
    if array.dtype.name == "bfloat16":  # From ml_dtypes, which torch does not know.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
