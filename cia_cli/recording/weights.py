"""Reads a file or a folder of weights, without ever unpickling it."""

import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch

from cia_cli.base.errors import InputError
from cia_cli.core.weights import Weights
from cia_cli.models.finished import weights_in
from cia_cli.recording.tensors import as_weights


def read_weights(path: Path) -> Weights:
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
