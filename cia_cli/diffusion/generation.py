"""Samples pictures with DDIM, from prompts or from learnt tokens."""

from collections.abc import Sequence

import torch

from cia_cli.diffusion.target import Target


def generate(
    target: Target, prompts: Sequence[str] | torch.Tensor, noises: torch.Tensor, steps: int
) -> torch.Tensor:
    """A picture for each prompt and each starting noise: prompts x noises x 3 x side x side.

    The pictures are the decoder's own. A safety checker's black squares would corrupt a score.

    Args:
        target: The model.
        prompts: Texts, or learnt tokens, one a row.
        noises: Starting points, from `target.noise`.
        steps: The number of DDIM steps.
    """
    target.alpha_bar(steps - 1)
    scheduler, prompter = target.scheduler, target.prompter
    scheduler.set_timesteps(steps)
    pairs = torch.cartesian_prod(torch.arange(len(prompts)), torch.arange(len(noises)))

    def sample(rows: slice) -> torch.Tensor:
        which_prompt, which_noise = pairs[rows].T
        if isinstance(prompts, torch.Tensor):
            wanted = prompter.tokens(prompts[which_prompt])
        else:
            wanted = prompter.texts([prompts[row] for row in which_prompt.tolist()])
        latents = noises[which_noise]
        unguided = None if target.guidance == 1 else prompter.unguided(len(latents))
        for t in scheduler.timesteps.tolist():
            with target.half_precision():
                output = target.denoise(latents, t, wanted)
                if unguided:
                    output = target.denoise(latents, t, unguided).lerp(output, target.guidance)
            latents = scheduler.step(output, t, latents).prev_sample
        return latents

    pixels = target.decode(target.batcher.map("generation", len(pairs), sample))
    return torch.unflatten(pixels, 0, (len(prompts), len(noises)))
