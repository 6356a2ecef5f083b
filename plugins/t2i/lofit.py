"""LoFIT: how much of the error without the caption the caption explains.

With r the error of the prediction under the empty prompt, and d what the caption changes in that
prediction, a member's d points against its r. The score is the mean of -<r, d> / |d|.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from cia_cli.t2i import Context, Evidence, Query

from . import LoFitOptions


def attack(context: Context, queries: Sequence[Query], options: LoFitOptions) -> list[Evidence]:
    target, captions, explained = context.target, [query.caption for query in queries], []
    latents = target.encode(torch.stack([query.pixels for query in queries]))
    for t in options.timesteps:
        for noise in target.noise(options.noises, context.seed, f"lofit at {t}"):
            noisy = target.add_noise(latents, noise, t)
            bare = target.predict_noise(noisy, t, [""] * len(queries))
            change = normalize((target.predict_noise(noisy, t, captions) - bare).flatten(1))
            explained.append(((noise - bare).flatten(1) * change).sum(dim=1))
    return [Evidence(score) for score in torch.stack(explained).mean(dim=0).tolist()]
