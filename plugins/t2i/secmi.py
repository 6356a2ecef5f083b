"""Step-wise error comparison (Duan et al., arXiv 2302.01316), in its form without a network.

DDIM inversion carries the picture part of the way into noise. One more stride up and back again
returns a member nearer to where it was.
"""

from collections.abc import Sequence

import torch

from cia_cli.t2i import Context, Evidence, Query

from . import SecMiOptions


def attack(context: Context, queries: Sequence[Query], options: SecMiOptions) -> list[Evidence]:
    target, stride = context.target, options.stride
    captions = [query.caption for query in queries]

    def move(noisy: torch.Tensor, t: int, to: int) -> torch.Tensor:
        noise = target.predict_noise(noisy, t, captions)
        alpha_bar = target.alpha_bar(t)
        clean = (noisy - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()
        return target.add_noise(clean, noise, to)

    top = options.strides * stride
    noisy = target.encode(torch.stack([query.pixels for query in queries]))
    for t in range(0, top, stride):
        noisy = move(noisy, t, t + stride)
    returned = move(move(noisy, top, top + stride), top + stride, top)
    errors = (returned - noisy).square().flatten(1).sum(dim=1)
    return [Evidence(-error) for error in errors.tolist()]
