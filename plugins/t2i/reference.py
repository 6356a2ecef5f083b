"""The denoising loss beside a reference model's (after Watson et al., arXiv 2111.08440).

A picture that is merely easy has a low loss under both models. A member's fell in the fine-tuning.
"""

from collections.abc import Sequence

import torch

from cia_cli.t2i import Context, Evidence, Query

from . import ReferenceOptions

# An autoencoder has dropped the finest detail, so a latent's own shows under more noise.
_FOR_PIXELS, _FOR_LATENTS = (50, 150), (150, 300)


def attack(context: Context, queries: Sequence[Query], options: ReferenceOptions) -> list[Evidence]:
    latents = context.target.encode(torch.stack([query.pixels for query in queries]))
    tuned = errors(context, latents, queries, options)
    with context.reference.in_place():
        before = errors(context, latents, queries, options)
    gains = 2 * (before.norm(dim=2) / tuned.norm(dim=2)).log()
    return [Evidence(gain) for gain in gains.mean(dim=1).tolist()]


def errors(
    context: Context, latents: torch.Tensor, queries: Sequence[Query], options: ReferenceOptions
) -> torch.Tensor:
    """Pictures x draws x entries. Each noise comes with its negative, which cancels much of it."""
    target, captions, draws = context.target, [query.caption for query in queries], []
    for t in options.timesteps or (_FOR_LATENTS if target.takes_text else _FOR_PIXELS):
        noises = target.noise(options.pairs, context.seed, f"reference at {t}")
        for noise in (*noises, *-noises):
            predicted = target.predict_noise(target.add_noise(latents, noise, t), t, captions)
            draws.append((predicted - noise).flatten(1).double())
    return torch.stack(draws, dim=1)
