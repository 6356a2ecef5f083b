"""Conditional likelihood discrepancy (Zhai et al., arXiv 2405.14800).

A model learns a member together with its caption, so the loss rises further when that caption is
cut short. The shortened captions are its three thirds and the empty one.

Departure: the score is the discrepancy alone. `combined` fits it together with the loss.
"""

from collections.abc import Sequence

import torch

from cia_cli.t2i import Context, Evidence, Query

from . import ClidOptions
from .loss import denoising_loss


def attack(context: Context, queries: Sequence[Query], options: ClidOptions) -> list[Evidence]:
    target = context.target
    latents = target.encode(torch.stack([query.pixels for query in queries]))
    noises = target.noise(options.noises, context.seed, "clid")
    versions = zip(*([query.caption, *shortened(query.caption)] for query in queries), strict=True)
    full, *others = (
        denoising_loss(target, latents, captions, noises, options.timestep) for captions in versions
    )
    return [Evidence(rise) for rise in (torch.stack(others).mean(dim=0) - full).tolist()]


def shortened(caption: str) -> list[str]:
    words = caption.split()
    thirds = (words[len(words) * part // 3 : len(words) * (part + 1) // 3] for part in range(3))
    return [*map(" ".join, thirds), ""]
