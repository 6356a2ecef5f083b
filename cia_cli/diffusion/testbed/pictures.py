"""The testbed's embedded pictures: tiles of the photographs that ship with two libraries."""

import numpy as np
import skimage.data
import torch
from sklearn.datasets import load_sample_images
from torch.nn import functional

SIDE = 32
_TILE = 40
_KEPT = 764
_CONTRAST = 50


def embedded_pictures() -> torch.Tensor:
    """Tiles that share no pixel, as bytes: pictures x 3 x 32 x 32."""
    photographs = [
        skimage.data.astronaut(),
        skimage.data.chelsea(),
        skimage.data.coffee(),
        skimage.data.immunohistochemistry(),
        skimage.data.rocket(),
        skimage.data.stereo_motorcycle()[0],
        skimage.color.gray2rgb(skimage.data.camera()),
        skimage.color.gray2rgb(skimage.data.coins()),
        *load_sample_images().images,
    ]
    tiles = torch.cat([_tiles(photograph) for photograph in photographs])
    # Patches of sky are copies of each other, so none of them could be called a non-member.
    coarse = functional.avg_pool2d(tiles, 4)
    blurred = functional.avg_pool2d(coarse, 3, 1, 1, count_include_pad=False)
    detail = (coarse - blurred).std((1, 2, 3))
    tiles = tiles[detail.argsort(descending=True, stable=True)[:_KEPT]]
    # Evened out, or a small model would learn the bold tiles and pass over the faint ones.
    means = tiles.mean(dim=(2, 3), keepdim=True)
    contrast = functional.avg_pool2d(tiles - means, 4).std(dim=(1, 2, 3), keepdim=True)
    tint = (means - means.mean(dim=1, keepdim=True)) / 2
    return (128 + tint + (tiles - means) * _CONTRAST / contrast).clamp(0, 255).round().byte()


def _tiles(photograph: np.ndarray) -> torch.Tensor:
    pixels = torch.tensor(photograph, dtype=torch.float32)
    tiles = pixels.unfold(0, _TILE, _TILE).unfold(1, _TILE, _TILE).flatten(0, 1)
    return functional.interpolate(tiles, size=SIDE, mode="bilinear", antialias=True)
