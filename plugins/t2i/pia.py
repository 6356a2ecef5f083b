"""The proximal initialisation attack (Kong et al., arXiv 2305.18355).

The noise that the model sees in the clean picture replaces random noise. Once the picture is
noised with it, the model finds it again more exactly on a member.
"""

from collections.abc import Sequence

import torch

from cia_cli.t2i import Context, Evidence, Query

from . import PiaOptions


def attack(context: Context, queries: Sequence[Query], options: PiaOptions) -> list[Evidence]:
    target, t = context.target, options.timestep
    latents = target.encode(torch.stack([query.pixels for query in queries]))
    captions = [query.caption for query in queries]
    own_noise = target.predict_noise(latents, 0, captions)
    found = target.predict_noise(target.add_noise(latents, own_noise, t), t, captions)
    errors = (found - own_noise).flatten(1).norm(p=options.norm, dim=1)
    return [Evidence(-error) for error in errors.tolist()]
