"""Trains a shadow: the base, tuned as the target was, on pictures that the target has not seen."""

import copy
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch

from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.base.hashing import derive_seed, digest
from cia_cli.base.progress import Listener
from cia_cli.diffusion.pictures import Picture
from cia_cli.diffusion.places import cache_folder
from cia_cli.diffusion.reference import Reference
from cia_cli.diffusion.reference_loading import TRAINED_ON
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.tuning import TuningOptions, fine_tune
from cia_cli.diffusion.weights import DENOISER, lora_layers, merged, plain_parameters


def trained_shadow(
    target: Target,
    base: Reference,
    pictures: Sequence[Picture],
    options: TuningOptions,
    seed: int,
    progress: Listener,
) -> Path:
    """Its file in the cache. It trains what the target's denoiser did: a LoRA, or some layers."""
    shown = [(picture.digest, picture.caption) for picture in pictures]
    key = digest(target.fingerprint, base.fingerprint, shown, options, seed)
    path = cache_folder() / f"{key}.safetensors"
    if path.exists():
        return path
    if not (changed := {name for name, _ in base.changes() if name.startswith(DENOISER)}):
        raise InputError("The model's denoiser is its base's.", "Leave out --shadow-pictures.")
    denoiser = copy.deepcopy(target.pipeline.unet).float()
    alone = SimpleNamespace(unet=denoiser)
    adapted, plain = lora_layers(alone), plain_parameters(alone)
    for name in plain.keys() & base.weights.keys():
        plain[name].data = base.weights[name].to(plain[name], copy=True)
    tuned = {name: plain[name].requires_grad_() for name in sorted(changed) if not adapted}
    with target.runtime.seeded(derive_seed(seed, "shadow")):
        for layer in adapted.values():
            _start_afresh(layer)
    pixels = torch.stack([picture.pixels(target.resolution) for picture in pictures])
    captions = [picture.caption or "" for picture in pictures]
    # For the base's text encoders.
    with base.in_place():
        for _ in fine_tune(denoiser, target, pixels, captions, options, seed, progress):
            pass
    weights = tuned | {f"{name}.weight": merged(layer) for name, layer in adapted.items()}
    path.parent.mkdir(mode=0o700, exist_ok=True)
    stored = {name: each.detach().cpu().contiguous() for name, each in weights.items()}
    digests = " ".join(picture.digest for picture in pictures)
    write_atomically(path, safetensors.torch.save(stored, {TRAINED_ON: digests}))
    return path


def _start_afresh(layer: Any) -> None:
    (adapter,) = layer.lora_A
    layer.enable_adapters(True)
    layer.reset_lora_parameters(adapter, True)
    for each in layer.lora_magnitude_vector.values():
        each.weight.data = layer.weight.flatten(1).norm(dim=1).view_as(each.weight)
