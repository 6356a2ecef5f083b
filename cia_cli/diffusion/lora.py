"""Puts a LoRA on a pipeline, and holds each layer to what the file says."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest
from cia_cli.core.weights import Weights
from cia_cli.diffusion.hub import loading, require_safetensors
from cia_cli.diffusion.weights import lora_change, lora_layers, merged, tuned_parts, with_magnitudes

_Entry = dict[str, torch.Tensor]
"""One layer's tensors in the file, by their roles."""

_ROLES = {
    "down": r"[._](lora_A|lora_down|lora\.down|lora_linear_layer\.down)\.weight$",
    "up": r"[._](lora_B|lora_up|lora\.up|lora_linear_layer\.up)\.weight$",
    "alpha": r"\.alpha$",
    "dora_scale": r"\.dora_scale$",
    "magnitudes": r"\.lora_magnitude_vector(\.weight)?$",
}
# Tokens that some trainers bundle. They change no layer.
_BUNDLED = ("bundle_emb.", "emb_params", "string_to_param")
_USUAL_NAMES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")
_PEFT_PREFIX, _PEFT_CONFIG = "base_model.model.", "adapter_config.json"
_SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
_REMEDY = "Give --lora a .safetensors file that was trained on the model that --model names."


def lora_file(lora: str) -> Path:
    """A trainer's folder stands for the file in it."""
    path = Path(lora)
    return next((path / name for name in _USUAL_NAMES if (path / name).is_file()), path)


def is_lora_file(name: str) -> bool:
    if (path := lora_file(name)).suffix != ".safetensors" or not path.is_file():
        return False
    with loading(name, _REMEDY), safe_open(path, "pt") as file:
        return any(re.search(_ROLES["down"], key) for key in file.keys())  # noqa: SIM118


def add_lora(pipeline: Any, lora: str) -> Weights:
    """Gives the former values of the model's own weights that it had to change."""
    if (path := lora_file(lora)).is_dir():
        raise InputError(f"{lora} holds no {' or '.join(_USUAL_NAMES)}.", _REMEDY)
    require_safetensors(path)
    with loading(f"the LoRA {lora}", _REMEDY):
        tensors = {k: v for k, v in load_file(path).items() if not k.startswith(_BUNDLED)}
        entries = _entries(tensors)
        if part := _part_that_has(pipeline, [name.removeprefix(_PEFT_PREFIX) for name in entries]):
            _attach(part, entries, _peft_settings(path, entries))
        elif hasattr(pipeline, "load_lora_weights"):
            pipeline.load_lora_weights(path.parent, weight_name=path.name, use_safetensors=True)
        layers = lora_layers(pipeline)
        # diffusers only logs layers that it cannot place. The audit would be of the base model,
        # and would clear the very pictures that the LoRA was trained on.
        if not layers or len(layers) != len(entries):
            raise ValueError(f"{len(layers)} of its {len(entries)} layers fit the model")
        return _held_to_the_file(layers, entries)


def _entries(tensors: Weights) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = defaultdict(dict)
    for key, tensor in tensors.items():
        found = ((role, re.search(pattern, key)) for role, pattern in _ROLES.items())
        role, match = next((each for each in found if each[1]), ("", None))
        if match is None:
            raise ValueError(f"{key} is no part of a LoRA or DoRA. Merge it into the model first")
        entries[key[: match.start()]][role] = tensor
    for name, entry in entries.items():
        if not {"down", "up"} <= entry.keys():
            raise ValueError(f"{name} lacks one of its two matrices")
    return entries


def _part_that_has(pipeline: Any, names: list[str]) -> torch.nn.Module | None:
    """peft and `save_lora_adapter` write one part's layers under their own names."""
    for part in tuned_parts(pipeline).values():
        if names and set(names) <= dict(part.named_modules()).keys():
            return part
    return None


def _peft_settings(path: Path, entries: dict[str, _Entry]) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        stated = (file.metadata() or {}).get("lora_adapter_metadata")
    if not stated and (config := path.with_name(_PEFT_CONFIG)).is_file():
        stated = config.read_text("utf-8")
    if stated:
        return {key: value for key, value in json.loads(stated).items() if key in _SCALING}
    if any(name.startswith(_PEFT_PREFIX) for name in entries):
        raise ValueError(f"its strength is in {_PEFT_CONFIG}, which is not beside it")
    ranks = {name: len(entry["down"]) for name, entry in entries.items()}
    has_magnitudes = any("magnitudes" in entry for entry in entries.values())
    return {"rank_pattern": ranks, "alpha_pattern": ranks, "use_dora": has_magnitudes}


def _attach(part: torch.nn.Module, entries: dict[str, _Entry], settings: dict[str, Any]) -> None:
    by_name = {name.removeprefix(_PEFT_PREFIX): entry for name, entry in entries.items()}
    names = "|".join(map(re.escape, by_name))
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=names, **settings), part)
    for name, entry in by_name.items():
        layer: Any = part.get_submodule(name)
        holders = {"down": layer.lora_A, "up": layer.lora_B}
        holders["magnitudes"] = layer.lora_magnitude_vector
        for role, holder in holders.items():
            for each in holder.values():
                each.weight.data = entry[role].to(each.weight).reshape(each.weight.shape)


def _held_to_the_file(layers: dict[str, Any], entries: dict[str, _Entry]) -> Weights:
    """diffusers gives kohya's layers one alpha, and drops `dora_scale`. Both are put right here.

    A layer is found in the file by its matrices, which checks that they arrived unchanged.
    """
    like = next(iter(next(iter(layers.values())).lora_A.values())).weight
    by_content, former = defaultdict(list), {}
    for name, entry in entries.items():
        by_content[digest([entry[role].to(like).flatten() for role in ("down", "up")])].append(name)
    has_alphas = any("alpha" in entry for entry in entries.values())
    for name, layer in layers.items():
        (adapter,) = layer.lora_A
        content = digest([each[adapter].weight.flatten() for each in (layer.lora_A, layer.lora_B)])
        entry = _the_one(name, {key: entries[key] for key in by_content[content]})
        if has_alphas:
            rank = len(entry["down"])
            layer.scaling[adapter] = float(entry.get("alpha", rank)) / rank
        if ("magnitudes" in entry) != bool(layer.lora_magnitude_vector):
            raise ValueError(f"the magnitudes of {name} were not loaded")
        if (scales := entry.get("dora_scale")) is not None:
            # LyCORIS's older files have a length for each input.
            axis = int(scales.ndim > 1 and scales.shape[0] == 1 != len(layer.weight))
            former[f"{name}.weight"] = layer.weight.data
            wanted = with_magnitudes(merged(layer), scales, axis)
            layer.weight.data = (wanted - lora_change(layer)).to(layer.weight)
    return former


def _the_one(layer: str, alike: dict[str, _Entry]) -> _Entry:
    ending = layer.partition(".")[2].replace(".", "_")
    named = [entry for key, entry in alike.items() if key.replace(".", "_").endswith(ending)]
    if len({digest(entry) for entry in named or alike.values()}) != 1:
        raise ValueError(f"{layer} was loaded with other values than the file's")
    return (named or list(alike.values()))[0]
