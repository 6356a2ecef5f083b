"""Puts a LoRA on a pipeline, and makes sure that all of it took hold."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from cia_cli.base.errors import InputError
from cia_cli.diffusion.hub import loading
from cia_cli.diffusion.single_file import require_safetensors
from cia_cli.diffusion.target import is_lora

_DOWN_MATRIX = re.compile(r"(lora_A|down)\.weight$")
_REMEDY = "Give --lora a .safetensors file that was trained on the model that --model names."


def add_lora(pipeline: Any, lora: str) -> None:
    path = Path(lora)
    if not hasattr(pipeline, "load_lora_weights"):
        raise InputError("An unconditional model takes no LoRA.", "Leave out --lora.")
    require_safetensors(path)
    with loading(f"the LoRA {lora}", _REMEDY):
        with safe_open(path, "pt") as file:
            stored = sum(bool(_DOWN_MATRIX.search(key)) for key in file.keys())  # noqa: SIM118
        pipeline.load_lora_weights(str(path.parent), weight_name=path.name, use_safetensors=True)
        parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        attached = sum(is_lora(module) for part in parts for module in part.modules())
        # diffusers only logs layers that it cannot place. The audit would be of the base model,
        # and would clear the very pictures that the LoRA was trained on.
        if attached == 0 or attached != stored:
            raise ValueError(f"{attached} of its {stored} layers fit the model")
