"""Fitnesses for ti-ga that need no generation: the denoising loss, and its gain on a reference."""

import torch

from cia_cli.t2i import Context

from . import FITNESS_TIMESTEPS, TiGaOptions


def by_loss(
    context: Context, pixels: torch.Tensor, options: TiGaOptions, tokens: torch.Tensor
) -> list[list[float]]:
    """For pictures x candidates. The noises are not those that the inversion was fitted on."""
    latents = context.target.encode(pixels).repeat_interleave(tokens.shape[1], dim=0)
    fitness = -_log_loss(context, latents, tokens.flatten(0, 1), options.images)
    if options.fitness == "gain":
        with context.reference.in_place():
            fitness += _log_loss(context, latents, tokens.flatten(0, 1), options.images)
    return fitness.view(tokens.shape[:2]).tolist()


def _log_loss(
    context: Context, latents: torch.Tensor, tokens: torch.Tensor, noises: int
) -> torch.Tensor:
    target = context.target

    def of(rows: slice) -> torch.Tensor:
        conditioning, logs = target.prompter.tokens(tokens[rows]), []
        for t in FITNESS_TIMESTEPS:
            for noise in target.noise(noises, context.seed, f"fitness at {t}"):
                output = target.denoise(target.add_noise(latents[rows], noise, t), t, conditioning)
                errors = output - target.wanted(latents[rows], noise, t)
                logs.append(errors.square().flatten(1).mean(dim=1).log())
        return torch.stack(logs).mean(dim=0)

    return target.batcher.map("denoising", len(latents), of)
