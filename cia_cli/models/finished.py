"""A folder from `save_pretrained`: a finished fine-tune, or an adapter."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from cia_cli.base.errors import InputError
from cia_cli.base.hub import from_hub, loading, model_from_hub
from cia_cli.base.references import HUB_PREFIX
from cia_cli.core.weights import Weights

_ADAPTER, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE = "Merge it into its base with merge_and_unload(), save that, and give the new folder."
_NOT_REBUILT = ("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
# The others, such as PiSSA, change the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TASKS = {
    "CAUSAL_LM": "language-model",
    "CausalLM": "language-model",
    "LMHeadModel": "language-model",
    "SemanticSegmentation": "segmentation",
}


def weights_in(folder: Path) -> Weights:
    if (folder / _ADAPTER).exists():
        with loading(f"the adapter in {folder}", f"Save it as {_ADAPTER_WEIGHTS}, peft's default."):
            return safetensors.torch.load_file(folder / _ADAPTER_WEIGHTS)
    # Through the library, which joins shards and knows the older names of tensors.
    network, report = model_from_hub(_kind_of(folder), str(folder))
    if lacking := report["missing_keys"]:
        raise InputError(f"{folder} lacks the tensor {min(lacking)}.", "Save the model again.")
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def settings_of(folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    return _said_by(folder) | {**given}


def _said_by(folder: Path) -> dict[str, Any]:
    """What the folder says of its model. A fine-tune names no base, so it stands in for one."""
    if not (folder / _ADAPTER).exists():
        return {"model.name": f"{HUB_PREFIX}{folder}"} | _task_of(_kind_of(folder))
    with loading(f"{folder / _ADAPTER}", "Save the adapter again."):
        config = json.loads((folder / _ADAPTER).read_bytes())
        unusual = [key for key in _NOT_REBUILT if config.get(key)]
        unusual += ["peft_type"] * (config["peft_type"] != "LORA")
        start = config.get("init_lora_weights", True)
        unusual += ["init_lora_weights"] * (start not in _PLAIN_STARTS)
        if unusual:
            cause = f"The adapter in {folder} has a {unusual[0]} that cia does not rebuild."
            raise InputError(cause, _MERGE)
        names = [name.removeprefix("base_model.model.") for name in weights_in(folder)]
        adapted = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
        others = (name.replace(".base_layer", "") for name in names if ".lora_" not in name)
        whole = {name.rpartition(".")[0] for name in others}
        lora = {
            "rank": config["r"],
            "alpha": config["lora_alpha"],
            "targets": sorted(adapted),
            "also_train": sorted(whole - adapted),
            "rslora": config.get("use_rslora", False),
            "dora": config.get("use_dora", False),
        }
    base = config.get("base_model_name_or_path")
    settings = {f"model.lora.{key}": value for key, value in lora.items()}
    settings |= {"model.name": f"{HUB_PREFIX}{base}"} if base else {}
    return settings | _task_of(str(config.get("task_type")))


def _kind_of(folder: Path) -> str:
    return str(next(iter(from_hub("AutoConfig", str(folder)).architectures or ()), "AutoModel"))


def _task_of(kind: str) -> dict[str, str]:
    return next(({"task": task} for ending, task in _TASKS.items() if kind.endswith(ending)), {})
