"""The denoising loss (Matsumoto et al., arXiv 2302.03262).

A model predicts the noise on a picture that it trained on better than on one that it did not.
"""

from collections.abc import Sequence

import torch

from cia_cli.t2i import Context, Evidence, Query, Target

from . import LossOptions


def attack(context: Context, queries: Sequence[Query], options: LossOptions) -> list[Evidence]:
    target = context.target
    latents = target.encode(torch.stack([query.pixels for query in queries]))
    noises = target.noise(options.noises, context.seed, "loss")
    captions = [query.caption for query in queries]
    losses = denoising_loss(target, latents, captions, noises, options.timestep)
    return [Evidence(-loss) for loss in losses.tolist()]


def denoising_loss(
    target: Target, latents: torch.Tensor, captions: Sequence[str], noises: torch.Tensor, t: int
) -> torch.Tensor:
    """Each picture's mean squared error, over all of `noises`."""
    errors = [
        target.predict_noise(target.add_noise(latents, noise, t), t, captions) - noise
        for noise in noises
    ]
    return torch.stack(errors, dim=1).square().flatten(1).mean(dim=1)
