"""Copies of a user's weights, in whatever form their training or their files hold them."""

import zipfile
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from cia_cli.base.errors import InputError
from cia_cli.core.weights import Weights
from cia_cli.models.finished import weights_in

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


def read_weights(path: Path) -> Weights:
    """Reads a file or a folder of weights, without ever unpickling it."""
    if path.is_dir():
        return weights_in(path)
    if not path.is_file():
        raise InputError(f"There is no file of weights {path}.", "Check the path.")
    try:
        if path.suffix.lower() != ".npz":
            return safetensors.torch.load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return as_weights({name.removeprefix("arr_"): arrays[name] for name in arrays.files})
    except (safetensors.SafetensorError, zipfile.BadZipFile, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is not a whole safetensors or .npz file. What torch.save writes is a pickle, "
            "which can run code, so it is never opened.",
            "Save the weights with safetensors.torch.save_model(model, 'model.safetensors').",
        ) from error
