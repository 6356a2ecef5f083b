"""Finds the layers of a flow model that a LoRA means by kohya's or the original model's names.

diffusers converts none of these for Stable Diffusion 3, and drops some layers and alphas for FLUX.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormContinuous

from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.weights import tuned_parts

Entry = dict[str, torch.Tensor]
"""One layer's tensors in the file, by their roles."""

_OF_DENOISER = re.compile(r"^(lora_unet|(lora_)?transformer|(model_)?diffusion_model)_")
_OF_ENCODER = re.compile(r"^(?:lora_te|text_encoder)_?(\d)?_(?:text_model_)?")


def flat(name: str) -> str:
    return re.sub(r"[.-]", "_", name)


def by_own_names(
    pipeline: Any, family: type[Family], entries: dict[str, Entry]
) -> dict[str, Entry]:
    """By part and layer, as in `transformer.proj_out`. A fused layer is cut into the model's."""
    parts = tuned_parts(pipeline)
    denoiser, *encoders = parts
    layers = {
        owner: {flat(name).removeprefix("text_model_"): name for name, _ in part.named_modules()}
        for owner, part in parts.items()
    }
    found: dict[str, Entry] = {}
    for name, entry in entries.items():
        owner, rest = denoiser, _OF_DENOISER.sub("", flat(name))
        if start := _OF_ENCODER.match(flat(name)):
            # kohya calls T5 the third encoder, even where there are two.
            owner = encoders[min(int(start[1] or 1), len(encoders)) - 1]
            rest = flat(name)[start.end() :]
        if rest in layers[owner]:
            pieces = {layers[owner][rest]: entry}
        else:
            pieces = dict(_of_original(parts[owner], family, rest, entry))
        if not pieces or any(f"{owner}.{each}" in found for each in pieces):
            raise ValueError(f"the model has no layer for {name}")
        found |= {f"{owner}.{each}": piece for each, piece in pieces.items()}
    return found


def _of_original(
    part: Any, family: type[Family], name: str, entry: Entry
) -> Iterator[tuple[str, Entry]]:
    rules = family.original_names.items()
    names = [
        n for was, now in rules if (m := re.fullmatch(was, name)) for n in m.expand(now).split()
    ]
    if not names:
        return
    heights = [len(part.get_submodule(each).weight) for each in names]
    by_row = {role: entry[role] for role in ("up", "dora_scale", "magnitudes") if role in entry}
    if any(len(each) != sum(heights) for each in by_row.values()):
        raise ValueError(f"{name} has other sizes than the model's layer")
    if isinstance(part.get_submodule(names[0].rpartition(".")[0]), AdaLayerNormContinuous):
        # The original gives the shift and then the scale, and diffusers the other way round.
        by_row = {role: each.roll(len(each) // 2, dims=0) for role, each in by_row.items()}
    for place, each in enumerate(names):
        yield each, entry | {role: rows.split(heights)[place] for role, rows in by_row.items()}
