"""Fine-tunes a denoiser as diffusers' training scripts do: for shadows, testbeds and benchmarks."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from cia_cli.base.errors import InputError
from cia_cli.base.files import write_atomically
from cia_cli.base.hashing import derive_seed, digest
from cia_cli.base.progress import Listener, track
from cia_cli.base.settings import Options
from cia_cli.diffusion.families.base import Family
from cia_cli.diffusion.pictures import Picture
from cia_cli.diffusion.places import cache_folder
from cia_cli.diffusion.reference import TRAINED_ON, Reference
from cia_cli.diffusion.target import Target
from cia_cli.diffusion.weights import DENOISERS, denoiser_name, lora_layers, merged, plain_weights


class TuningOptions(Options):
    epochs: int = Field(10, ge=1, le=100_000)
    batch_size: int = Field(8, ge=1)
    learning_rate: float = Field(1e-4, gt=0, description="AdamW's")


def training_draws(family: Family, latents: Tensor) -> tuple[Tensor, Tensor]:
    """A random noise and time for each picture."""
    times = family.schedule.drawn_times(latents)
    return torch.randn_like(latents), times


def fine_tune(
    denoiser: Any,
    target: Target,
    pixels: Tensor,
    captions: Sequence[str],
    options: TuningOptions,
    seed: int,
    progress: Listener,
) -> Iterator[int]:
    """Trains what requires a gradient in `denoiser`, and gives each epoch's number at its end.

    The `target` lends its autoencoder, its text encoders and its noise schedule.
    """
    runtime, trained = target.runtime, [p for p in denoiser.parameters() if p.requires_grad]
    with torch.no_grad():
        latents = target.encode(pixels.to(runtime.device))
    optimiser = torch.optim.AdamW(trained, options.learning_rate, fused=True)
    epochs = range(1, options.epochs + 1)
    for epoch in track(epochs, "Fine-tuning, epoch", len(epochs), progress):
        with runtime.seeded(derive_seed(seed, f"fine-tuning epoch {epoch}")):
            for rows in torch.randperm(len(latents)).split(options.batch_size):
                optimiser.zero_grad()
                said = [captions[row] for row in rows.tolist()]
                if not _backward(denoiser, trained, target, latents[rows], said).isfinite():
                    raise InputError("The fine-tuning diverged.", "Lower its learning_rate.")
                torch.nn.utils.clip_grad_norm_(trained, 1)
                optimiser.step()
        yield epoch


def _backward(
    denoiser: Any, trained: Sequence[Tensor], target: Target, latents: Tensor, captions: list[str]
) -> Tensor:
    """Gives the batch's loss and fills in its gradient, in as many parts as the memory asks for."""
    whole = latents, *training_draws(target.family, latents)

    def of_part(rows: slice) -> tuple[Tensor, Sequence[Tensor | None]]:
        text = target.conditioning(captions[rows])
        part, noise, times = (each[rows] for each in whole)
        with torch.enable_grad():
            with target.runtime.training_precision():
                loss = target.family.losses(part, noise, times, text, denoiser).mean()
            loss = loss * (len(part) / len(latents))
        return loss.detach(), torch.autograd.grad(loss, trained, allow_unused=True)

    total = latents.new_zeros(())
    for loss, gradients in target.batcher.each("fine-tuning", len(latents), of_part):
        total += loss
        for tensor, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                # The fused optimiser needs each gradient laid out as its tensor is.
                before = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                tensor.grad = before.add_(gradient)
    return total


def trained_shadow(
    target: Target,
    base: Reference,
    pictures: Sequence[Picture],
    options: TuningOptions,
    seed: int,
    progress: Listener,
) -> Path:
    """The file, in the cache, of the base after tuning on pictures that the target has not seen.

    It trains what the target's denoiser did: a LoRA, or some layers.
    """
    shown = [(picture.digest, picture.caption) for picture in pictures]
    key = digest(target.fingerprint, base.fingerprint, shown, options, seed)
    path = cache_folder() / f"{key}.safetensors"
    if path.exists():
        return path
    if not (changed := {name for name, _ in base.changes() if name.startswith(DENOISERS)}):
        raise InputError("The model's denoiser is its base's.", "Leave out --shadow-pictures.")
    denoiser = copy.deepcopy(target.family.denoiser).float()
    alone = SimpleNamespace(**{denoiser_name(target.pipeline): denoiser})
    adapted, plain = lora_layers(alone), plain_weights(alone)
    for name in plain.keys() & base.weights.keys():
        plain[name].data = base.weights[name].to(plain[name], copy=True)
    tuned = {name: plain[name].requires_grad_() for name in sorted(changed) if not adapted}
    with target.runtime.seeded(derive_seed(seed, "shadow")):
        # The LoRA starts afresh.
        for layer in adapted.values():
            (adapter,) = layer.lora_A
            layer.enable_adapters(True)
            layer.reset_lora_parameters(adapter, True)
            for each in layer.lora_magnitude_vector.values():
                each.weight.data = layer.weight.flatten(1).norm(dim=1).view_as(each.weight)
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
