"""MoFit (arXiv 2602.22689), which needs no caption.

1. Perturb the picture until, under the empty prompt, it is denoised well at one time and noise.
2. Fit the prompt's embedding to that copy.
3. Denoise the picture itself under that embedding. A member minds a wrong prompt more, so the
   score is how far its loss rises above that under the empty prompt.

Departures: the latent is perturbed, and not the pixels, and the embedding starts from the empty
prompt's, and not from a written caption's.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from cia_cli.t2i import Context, Evidence, Query

from . import MoFitOptions

_STATES = "encoder_hidden_states"


def mofit(context: Context, queries: Sequence[Query], options: MoFitOptions) -> list[Evidence]:
    target = context.target
    latents = target.encode(torch.stack([query.pixels for query in queries]))
    rises = target.batcher.map("mofit", len(latents), lambda r: _rise(context, latents[r], options))
    return [Evidence(rise) for rise in rises.tolist()]


def _rise(context: Context, latents: torch.Tensor, options: MoFitOptions) -> torch.Tensor:
    target, t = context.target, options.timestep
    noise, empty = target.noise(1, context.seed, "mofit"), target.conditioning([""] * len(latents))

    def loss(clean: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        noisy = target.add_noise(clean, noise, t)
        output = target.denoise(noisy, t, empty | {_STATES: states.to(empty[_STATES])})
        return (target.as_noise(output, noisy, t) - noise).square().flatten(1).mean(dim=1)

    copy, states = latents.clone(), empty[_STATES].float().clone()
    for step in range(options.steps):
        size = options.step_size * (1 - step / options.steps)
        copy -= size * _gradient(partial(loss, states=states), copy).sign()
    optimiser = torch.optim.Adam([states], lr=options.learning_rate)
    for _ in range(options.steps):
        states.grad = _gradient(partial(loss, copy), states)
        optimiser.step()
    return loss(latents, states) - loss(latents, empty[_STATES])


@torch.enable_grad()
def _gradient(loss: Callable[[torch.Tensor], torch.Tensor], at: torch.Tensor) -> torch.Tensor:
    at = at.detach().requires_grad_()
    return torch.autograd.grad(loss(at).sum(), at)[0].nan_to_num()
