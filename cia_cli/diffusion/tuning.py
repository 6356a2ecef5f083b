"""Fine-tunes a denoiser as diffusers' training scripts do: for shadows, testbeds and benchmarks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pydantic import Field
from torch.nn.functional import mse_loss

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_seed
from cia_cli.base.progress import Listener, Step
from cia_cli.base.settings import Options
from cia_cli.diffusion.prompts import Conditioning
from cia_cli.diffusion.target import Target


class TuningOptions(Options):
    epochs: int = Field(10, ge=1, le=100_000)
    batch_size: int = Field(8, ge=1)
    learning_rate: float = Field(1e-4, gt=0, description="AdamW's")


def training_loss(
    denoiser: Any, scheduler: Any, latents: torch.Tensor, conditioning: Conditioning
) -> torch.Tensor:
    """At a random time and noise for each picture."""
    times = torch.randint(len(scheduler.betas), (len(latents),), device=latents.device)
    noise = torch.randn_like(latents)
    wanted = {
        "epsilon": noise,
        "v_prediction": scheduler.get_velocity(latents, noise, times),
        "sample": latents,
    }[scheduler.config.prediction_type]
    output = denoiser(scheduler.add_noise(latents, noise, times), times, **conditioning).sample
    return mse_loss(output.float(), wanted)


def fine_tune(
    denoiser: Any,
    target: Target,
    pixels: torch.Tensor,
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
    for epoch in range(1, options.epochs + 1):
        progress(Step("Fine-tuning, epoch", epoch - 1, options.epochs))
        with runtime.seeded(derive_seed(seed, f"fine-tuning epoch {epoch}")):
            for rows in torch.randperm(len(latents)).split(options.batch_size):
                with torch.no_grad():
                    given = target.conditioning([captions[row] for row in rows.tolist()])
                with torch.enable_grad(), runtime.training_precision():
                    loss = training_loss(denoiser, target.scheduler, latents[rows], given)
                if not loss.isfinite():
                    raise InputError("The fine-tuning diverged.", "Lower its learning_rate.")
                optimiser.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(trained, 1)
                optimiser.step()
        yield epoch
    progress(Step("Fine-tuning, epoch", options.epochs, options.epochs))
