"""The pictures and captions of the testbed's base, which must learn to read a prompt."""

from collections.abc import Callable

import torch
from sklearn.cluster import KMeans
from torch.nn.functional import adaptive_avg_pool2d

from cia_cli.diffusion.testbed.parts import NAMES

_KINDS = 32


def varied(pictures: torch.Tensor) -> torch.Tensor:
    """Turned and mirrored, so that there are too many for the base to learn by heart."""
    turned = torch.cat([pictures.rot90(turns, dims=(2, 3)) for turns in range(4)])
    return torch.cat([turned, turned.flip(3)])


def kind_namer(pictures: torch.Tensor) -> Callable[[torch.Tensor], list[str]]:
    """Names the kind of a picture: which cluster of these its coarse layout belongs to."""

    def layouts(pixels: torch.Tensor) -> object:
        return adaptive_avg_pool2d(pixels, 4).flatten(1).cpu().numpy()

    clusters = KMeans(_KINDS, random_state=0).fit(layouts(pictures))
    return lambda pixels: [NAMES[-1 - kind] for kind in clusters.predict(layouts(pixels))]
