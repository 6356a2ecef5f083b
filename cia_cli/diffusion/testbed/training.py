"""Trains the testbed's autoencoder on other pictures, and its denoiser on the members."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import mse_loss

from cia_cli.base.progress import Listener, track
from cia_cli.diffusion.tuning import training_loss

_BATCH = 32
_LEARNING_RATE = 3e-3
# As in Stable Diffusion's training, which is what gives the empty prompt a meaning.
_CAPTIONS_DROPPED = 0.1


def train_autoencoder(vae: Any, pixels: torch.Tensor, steps: int, progress: Listener) -> None:
    def loss() -> torch.Tensor:
        batch = pixels[torch.randint(len(pixels), (_BATCH // 4,))]
        batch = batch[:, torch.randperm(3)].rot90(int(torch.randint(4, ())), dims=(2, 3))
        batch = batch.contiguous(memory_format=torch.channels_last)
        return mse_loss(vae.decode(vae.encode(batch).latent_dist.mean).sample, batch)

    _fit(vae, loss, steps, "Training the autoencoder", progress)
    with torch.no_grad():
        spread = vae.encode(pixels).latent_dist.mean.std()
    vae.register_to_config(scaling_factor=1 / float(spread))


def train_denoiser(
    pipeline: Any, pixels: torch.Tensor, captions: list[str], steps: int, progress: Listener
) -> None:
    vae, scheduler = pipeline.vae, pipeline.scheduler
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.mean * vae.config.scaling_factor
        prompts, empty = pipeline.encode_prompt(captions, pixels.device, 1, True)

    def loss() -> torch.Tensor:
        rows = torch.randint(len(latents), (_BATCH,))
        dropped = torch.rand(_BATCH, 1, 1, device=pixels.device) < _CAPTIONS_DROPPED
        prompt = {"encoder_hidden_states": torch.where(dropped, empty[rows], prompts[rows])}
        return training_loss(pipeline.unet, scheduler, latents[rows], prompt)

    _fit(pipeline.unet, loss, steps, "Training the denoiser", progress)


def _fit(
    model: Any, loss: Callable[[], torch.Tensor], steps: int, task: str, progress: Listener
) -> None:
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, _LEARNING_RATE, total_steps=steps, pct_start=0.15, cycle_momentum=False
    )
    for _ in track(range(steps), task, steps, progress):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()
    model.to(memory_format=torch.contiguous_format)
