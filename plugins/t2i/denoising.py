"""The attacks that read only how well the model predicts the noise on a picture."""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from cia_cli.t2i import Context, Evidence, Query, Target

from . import ClidOptions, LoFitOptions, LossOptions, PiaOptions, SecMiOptions


def loss(context: Context, queries: Sequence[Query], options: LossOptions) -> list[Evidence]:
    """The denoising loss (Matsumoto et al., arXiv 2302.03262).

    A model predicts the noise on a picture that it trained on better than on one that it did not.
    """
    target = context.target
    latents, captions = _encoded(target, queries)
    noises = target.noise(options.noises, context.seed, "loss")
    losses = _loss(target, latents, captions, noises, options.timestep)
    return [Evidence(-loss) for loss in losses.tolist()]


def pia(context: Context, queries: Sequence[Query], options: PiaOptions) -> list[Evidence]:
    """The proximal initialisation attack (Kong et al., arXiv 2305.18355).

    The noise that the model sees in the clean picture replaces random noise. Once the picture is
    noised with it, the model finds it again more exactly on a member.
    """
    target, t = context.target, options.timestep
    latents, captions = _encoded(target, queries)
    own_noise = target.predict_noise(latents, 0, captions)
    found = target.predict_noise(target.add_noise(latents, own_noise, t), t, captions)
    errors = (found - own_noise).flatten(1).norm(p=options.norm, dim=1)
    return [Evidence(-error) for error in errors.tolist()]


def secmi(context: Context, queries: Sequence[Query], options: SecMiOptions) -> list[Evidence]:
    """Step-wise error comparison (Duan et al., arXiv 2302.01316), in its form without a network.

    DDIM inversion carries the picture part of the way into noise. One more stride up and back again
    returns a member nearer to where it was.
    """
    target, stride = context.target, options.stride
    noisy, captions = _encoded(target, queries)

    def move(noisy: torch.Tensor, t: int, to: int) -> torch.Tensor:
        noise = target.predict_noise(noisy, t, captions)
        alpha_bar = target.alpha_bar(t)
        clean = (noisy - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()
        return target.add_noise(clean, noise, to)

    top = options.strides * stride
    for t in range(0, top, stride):
        noisy = move(noisy, t, t + stride)
    returned = move(move(noisy, top, top + stride), top + stride, top)
    errors = (returned - noisy).square().flatten(1).sum(dim=1)
    return [Evidence(-error) for error in errors.tolist()]


def clid(context: Context, queries: Sequence[Query], options: ClidOptions) -> list[Evidence]:
    """Conditional likelihood discrepancy (Zhai et al., arXiv 2405.14800).

    A model learns a member together with its caption, so the loss rises further when that caption
    is cut short. The shortened captions are its three thirds and the empty one.

    Departure: the score is the discrepancy alone. `combined` fits it together with the loss.
    """
    target = context.target
    latents, captions = _encoded(target, queries)
    noises = target.noise(options.noises, context.seed, "clid")
    versions = zip(*([caption, *shortened(caption)] for caption in captions), strict=True)
    full, *others = (_loss(target, latents, each, noises, options.timestep) for each in versions)
    return [Evidence(rise) for rise in (torch.stack(others).mean(dim=0) - full).tolist()]


def shortened(caption: str) -> list[str]:
    words = caption.split()
    thirds = (words[len(words) * part // 3 : len(words) * (part + 1) // 3] for part in range(3))
    return [*map(" ".join, thirds), ""]


def lofit(context: Context, queries: Sequence[Query], options: LoFitOptions) -> list[Evidence]:
    """LoFIT: how much of the error without the caption the caption explains.

    With r the error of the prediction under the empty prompt, and d what the caption changes in
    that prediction, a member's d points against its r. The score is the mean of -<r, d> / |d|.
    """
    target, explained = context.target, []
    latents, captions = _encoded(target, queries)
    for t in options.timesteps:
        for noise in target.noise(options.noises, context.seed, f"lofit at {t}"):
            noisy = target.add_noise(latents, noise, t)
            bare = target.predict_noise(noisy, t, [""] * len(queries))
            change = normalize((target.predict_noise(noisy, t, captions) - bare).flatten(1))
            explained.append(((noise - bare).flatten(1) * change).sum(dim=1))
    return [Evidence(score) for score in torch.stack(explained).mean(dim=0).tolist()]


def _encoded(target: Target, queries: Sequence[Query]) -> tuple[torch.Tensor, list[str]]:
    pixels = torch.stack([query.pixels for query in queries])
    return target.encode(pixels), [query.caption for query in queries]


def _loss(
    target: Target, latents: torch.Tensor, captions: Sequence[str], noises: torch.Tensor, t: int
) -> torch.Tensor:
    """Each picture's mean squared error, over all of `noises`."""
    noised = ((noise, target.add_noise(latents, noise, t)) for noise in noises)
    errors = [target.predict_noise(noisy, t, captions) - noise for noise, noisy in noised]
    return torch.stack(errors, dim=1).square().flatten(1).mean(dim=1)
