"""From a prompt to pictures, and from a picture to a token by textual inversion."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from cia_cli.base.hashing import derive_rng
from cia_cli.diffusion.target import Target

# Lifts gradients clear of half precision's underflow. Adam's steps do not depend on it.
_LOSS_SCALE = 256


def generate(
    target: Target, prompts: Sequence[str] | torch.Tensor, noises: torch.Tensor, steps: int
) -> torch.Tensor:
    """A picture for each prompt and each starting noise: prompts x noises x 3 x side x side.

    The pictures are the decoder's own. A safety checker's black squares would corrupt a score.

    Args:
        target: The model.
        prompts: Texts, or learnt tokens, one a row.
        noises: Starting points, from `target.noise`.
        steps: The number of steps: DDIM's, or Euler's for a flow model.
    """
    target.alpha_bar(steps - 1)
    family, prompter = target.family, target.prompter
    pairs = torch.cartesian_prod(torch.arange(len(prompts)), torch.arange(len(noises)))

    def sample(rows: slice) -> torch.Tensor:
        which_prompt, which_noise = pairs[rows].T
        if isinstance(prompts, torch.Tensor):
            wanted = prompter.tokens(prompts[which_prompt])
        else:
            wanted = prompter.texts([prompts[row] for row in which_prompt.tolist()])
        latents = noises[which_noise]
        unguided = None if target.guidance == 1 else prompter.unguided(len(latents))
        sampler = family.schedule.sampler(steps, latents)
        for time in sampler.timesteps.tolist():
            times = torch.full((len(latents),), time, device=latents.device)
            with target.half_precision():
                output = family.output(latents, times, wanted)
                if unguided:
                    output = family.output(latents, times, unguided).lerp(output, target.guidance)
            latents = sampler.step(output, time, latents).prev_sample
        return latents

    pixels = target.decode(target.batcher.map("generation", len(pairs), sample))
    return torch.unflatten(pixels, 0, (len(prompts), len(noises)))


def invert(
    target: Target, pixels: torch.Tensor, steps: int, learning_rate: float, seed: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Fits one token to each picture, after Gal et al. (arXiv 2208.01618).

    After each step, it yields the tokens and their losses.

    Args:
        target: The model.
        pixels: The pictures, from 0 to 1.
        steps: The number of Adam steps.
        learning_rate: Adam's.
        seed: Decides each step's time and noise.
    """
    latents = target.encode(pixels)
    tokens = target.prompter.first_guess().repeat(len(pixels), 1)
    optimiser = torch.optim.Adam([tokens], lr=learning_rate)
    times = derive_rng(seed, "inversion times").integers(target.timesteps, size=steps)

    @torch.enable_grad()
    def loss_and_gradient(rows: slice, noise: torch.Tensor, t: int) -> torch.Tensor:
        part = tokens[rows].clone().requires_grad_()
        conditioning = target.prompter.tokens(part)
        with target.half_precision():
            losses = target.losses(latents[rows], noise, t, conditioning)
        # A sum, so that no picture's gradient depends on how many others share its batch.
        (gradient,) = torch.autograd.grad(_LOSS_SCALE * losses.sum(), part)
        # A step that overflows half precision is passed over, as a gradient scaler would.
        gradient = torch.where(gradient.isfinite().all(dim=1, keepdim=True), gradient, 0)
        return torch.cat([losses.detach()[:, None], gradient], dim=1)

    for step, t in enumerate(times.tolist()):
        noise = target.noise(1, seed, f"inversion step {step}")
        work = partial(loss_and_gradient, noise=noise, t=t)
        both = target.batcher.map("inversion", len(tokens), work)
        tokens.grad = both[:, 1:].contiguous()
        optimiser.step()
        # A token that outgrows real words barely turns any more, and sticks in a poor minimum.
        tokens.copy_(target.prompter.no_longer_than_words(tokens))
        yield tokens.clone(), both[:, 0]
