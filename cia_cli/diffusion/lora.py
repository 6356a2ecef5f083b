"""Puts a LoRA on a pipeline, and holds each layer to what the file says."""

import json
import re
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import digest
from cia_cli.core.weights import Weights
from cia_cli.diffusion.families import families
from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.hub import loading, require_safetensors
from cia_cli.diffusion.lora_names import Entry, by_own_names, flat
from cia_cli.diffusion.stated import MARKS, stated_by
from cia_cli.diffusion.weights import lora_change, lora_layers, merged, tuned_parts, with_magnitudes
from cia_cli.diffusion.words import BUNDLED, learnt_words

_ROLES = {
    "down": r"[._](lora_A|lora_down|lora\.down|lora_linear_layer\.down)\.weight$",
    "up": r"[._](lora_B|lora_up|lora\.up|lora_linear_layer\.up)\.weight$",
    "alpha": r"\.alpha$",
    "dora_scale": r"\.dora_scale$",
    "magnitudes": r"\.lora_magnitude_vector(\.weight)?$",
}
_KOHYAS = re.compile(r"\.(alpha|dora_scale|lora_down\.weight)$")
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


class Lora:
    """A LoRA's file, read before the model is, so that most faults are found at once."""

    def __init__(self, name: str, family: type[Family]) -> None:
        self._name, self._family, self._path = name, family, lora_file(name)
        if self._path.is_dir():
            raise InputError(f"{name} holds no {' or '.join(_USUAL_NAMES)}.", _REMEDY)
        require_safetensors(self._path)
        with loading(f"the LoRA {name}", _REMEDY):
            tensors, has_folder = load_file(self._path), self._path.name in _USUAL_NAMES
            self._tensors = {
                k: v for k, v in tensors.items() if not k.startswith((*BUNDLED, *MARKS))
            }
            self._entries, self._has_more = (
                _entries(self._tensors),
                len(tensors) > len(self._tensors),
            )
            self.words = learnt_words(self._path, tensors, has_folder)
            stated = stated_by(
                self._path, self._path.with_name("README.md") if has_folder else None
            )
        tokens = " ".join(self.words).replace("> <s", "><s")
        self.stated = replace(stated, trigger_words=stated.trigger_words or tokens)
        self.replaced: Weights = {}
        """The former values of the model's own weights that it had to change."""
        # Two families can have layers of the same names and sizes.
        if (other := _family_with([stated.architecture.lower()])) and other.marks != family.marks:
            raise self._of_another(other)

    def loading(self) -> AbstractContextManager[None]:
        return loading(f"the LoRA {self._name} on this model of {self._family.name}", _REMEDY)

    def add_to(self, pipeline: Any) -> None:
        try:
            entries = self._load(pipeline)
            # diffusers only logs layers that it cannot place. The audit would be of the base model,
            # and would clear the very pictures that the LoRA was trained on.
            if not (layers := lora_layers(pipeline)) or len(layers) != len(entries):
                raise ValueError(f"{len(layers)} of its {len(entries)} layers fit the model")
        except Exception as error:
            other = _family_with(list(self._entries))
            if other and other.marks != self._family.marks:
                raise self._of_another(other) from error
            if "size mismatch" in str(error):
                raise ValueError("its layers have other sizes than the model's") from error
            raise
        self.replaced = _held_to_the_file(layers, entries)
        self._tensors, self._entries = {}, {}

    def _load(self, pipeline: Any) -> dict[str, Entry]:
        entries, parts = self._entries, tuned_parts(pipeline)
        is_diffusers = all(key.partition(".")[0] in parts for key in self._tensors)
        if part := _part_that_has(pipeline, [name.removeprefix(_PEFT_PREFIX) for name in entries]):
            _attach(part, entries, _peft_settings(self._path, entries))
        elif self._family.is_flow and (not is_diffusers or any(map(_KOHYAS.search, self._tensors))):
            entries = by_own_names(pipeline, self._family, entries)
            for owner, part in parts.items():
                start = f"{owner}."
                if own := {n[len(start) :]: e for n, e in entries.items() if n.startswith(start)}:
                    _attach(part, own, _unscaled(own))
        elif hasattr(pipeline, "load_lora_weights"):
            with TemporaryDirectory() as folder, safe_open(path := self._path, "pt") as file:
                # diffusers refuses a file that holds anything but layers.
                if self._has_more:
                    save_file(self._tensors, path := Path(folder, path.name), file.metadata())
                pipeline.load_lora_weights(path.parent, weight_name=path.name, use_safetensors=True)
        return entries

    def _of_another(self, other: type[Family]) -> InputError:
        return InputError(
            f"The LoRA {self._name} seems to be for {other.name}, and the model is "
            f"{self._family.name}.",
            "Give --model the model that it was trained on.",
        )


def _family_with(names: list[str]) -> type[Family] | None:
    flattened = list(map(flat, names))
    return next((k for k in families() if any(re.search(k.marks, n) for n in flattened)), None)


def _entries(tensors: Weights) -> dict[str, Entry]:
    entries: dict[str, Entry] = defaultdict(dict)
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


def _part_that_has(pipeline: Any, names: list[str]) -> Any:
    """peft and `save_lora_adapter` write one part's layers under their own names."""
    for part in tuned_parts(pipeline).values():
        if names and set(names) <= dict(part.named_modules()).keys():
            return part
    return None


def _peft_settings(path: Path, entries: dict[str, Entry]) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        stated = (file.metadata() or {}).get("lora_adapter_metadata")
    if not stated and (config := path.with_name(_PEFT_CONFIG)).is_file():
        stated = config.read_text("utf-8")
    if stated:
        return {key: value for key, value in json.loads(stated).items() if key in _SCALING}
    if any(name.startswith(_PEFT_PREFIX) for name in entries):
        raise ValueError(f"its strength is in {_PEFT_CONFIG}, which is not beside it")
    return _unscaled(entries)


def _unscaled(entries: dict[str, Entry]) -> dict[str, Any]:
    # Anchored, or `proj_out` would give its rank to every block's.
    ranks = {f"^{name}": len(entry["down"]) for name, entry in entries.items()}
    has_magnitudes = any("magnitudes" in entry for entry in entries.values())
    return {"rank_pattern": ranks, "alpha_pattern": ranks, "use_dora": has_magnitudes}


def _attach(part: torch.nn.Module, entries: dict[str, Entry], settings: dict[str, Any]) -> None:
    by_name = {name.removeprefix(_PEFT_PREFIX): entry for name, entry in entries.items()}
    names = "|".join(map(re.escape, by_name))
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=names, **settings), part)
    for name, entry in by_name.items():
        layer: Any = part.get_submodule(name)
        holders = {"down": layer.lora_A, "up": layer.lora_B}
        holders["magnitudes"] = layer.lora_magnitude_vector
        for role, holder in holders.items():
            for each in holder.values():
                if entry[role].numel() != each.weight.numel():
                    raise ValueError(f"{name} has other sizes than the model's layer")
                each.weight.data = entry[role].to(each.weight).reshape(each.weight.shape)


def _held_to_the_file(layers: dict[str, Any], entries: dict[str, Entry]) -> Weights:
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


def _the_one(layer: str, alike: dict[str, Entry]) -> Entry:
    ending = layer.partition(".")[2].replace(".", "_")
    named = [entry for key, entry in alike.items() if key.replace(".", "_").endswith(ending)]
    if len({digest(entry) for entry in named or alike.values()}) != 1:
        raise ValueError(f"{layer} was loaded with other values than the file's")
    return (named or list(alike.values()))[0]
