"""Reads what a training saved: a file of weights, or a folder of transformers, peft or timm."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.hub import ADAPTER, CONFIG, PARTS, loading, model_from_hub, saving_class, size_of
from cia_cli.core.weights import Weights

_ADAPTER_WEIGHTS, _WEIGHTS = "adapter_model.safetensors", "model.safetensors"


def read_weights(path: Path) -> Weights:
    """Reads a file or a folder of weights, without ever unpickling it."""
    if path.is_dir():
        return _weights_in(path)
    if not path.is_file():
        raise InputError(f"There is no file of weights {path}.", "Check the path.")
    try:
        if path.suffix.lower() != ".npz":
            return safetensors.torch.load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {n.removeprefix("arr_"): torch.tensor(arrays[n]) for n in arrays.files}
    except (safetensors.SafetensorError, zipfile.BadZipFile, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is not a whole safetensors or .npz file. What torch.save writes is a pickle, "
            "which can run code, so it is never opened.",
            "Save the weights with safetensors.torch.save_model(model, 'model.safetensors').",
        ) from error


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER).exists()


def entries_of(file: Path) -> dict[str, Any]:
    """A config as it is written. One that is absent has no entries."""
    with loading(str(file), "Save the model again."):
        return {**json.loads(file.read_bytes())} if file.exists() else {}


def timm_config(folder: Path) -> dict[str, Any]:
    """Empty unless timm saved the folder."""
    config = entries_of(folder / CONFIG)
    return config if "architecture" in config and "model_type" not in config else {}


def kind_of(folder: Path) -> str:
    """The class of transformers that saved a whole model."""
    if not (folder / CONFIG).exists():
        raise InputError(
            f"{folder} has neither {CONFIG} nor {ADAPTER}.",
            "Give the folder that save_pretrained wrote, or a safetensors file with --model.",
        )
    return saving_class(str(folder))


def copy_description(folder: Path, to: Path) -> None:
    """Copies all that is needed to build the model again, but for a whole model's weights.

    Files go by name, since a trainer's folder may hold records too.
    """
    to.mkdir(exist_ok=True)
    for pattern in (ADAPTER, _ADAPTER_WEIGHTS, *(name for each in PARTS.values() for name in each)):
        for file in filter(Path.is_file, folder.glob(pattern)):
            shutil.copyfile(file, to / file.name)
    if not is_adapter(folder):
        network = _whole_model(folder)
        # A head that trained apart from the embedding is loaded so, whatever the config says.
        head = network.get_output_embeddings()
        if head is not None and head.weight is not network.get_input_embeddings().weight:
            for config in (network.config, network.config.get_text_config()):
                config.tie_word_embeddings = False
            network.config.dtype = size_of(str(folder)).dtype  # Loading widened it.
            network.config.to_json_file(to / CONFIG)


def _weights_in(folder: Path) -> Weights:
    if is_adapter(folder):
        with loading(f"the adapter in {folder}", f"Save it as {_ADAPTER_WEIGHTS}, peft's default."):
            return safetensors.torch.load_file(folder / _ADAPTER_WEIGHTS)
    if timm_config(folder):
        return read_weights(folder / _WEIGHTS)
    return {name: tensor.clone() for name, tensor in _whole_model(folder).state_dict().items()}


def _whole_model(folder: Path) -> Any:
    """Through the library, which joins shards and knows the older names of tensors."""
    network, report = model_from_hub(kind_of(folder), str(folder))
    if lacking := report["missing_keys"]:
        raise InputError(f"{folder} lacks the tensor {min(lacking)}.", "Save the model again.")
    return network
