"""The testbed's pictures: the embedded ones, the role of each, and what the base learns from."""

from collections.abc import Callable

import numpy as np
import torch
from pydantic import Field
from skimage import color, data
from sklearn.cluster import KMeans
from sklearn.datasets import load_sample_images
from torch.nn import functional

from cia_cli.base.errors import InputError
from cia_cli.base.hashing import derive_rng
from cia_cli.base.settings import Options, added
from cia_cli.diffusion.testbed.parts import NAMES, SIDE

_TILE = 40
_KEPT = 764
_CONTRAST = 50
_MOST_FOR_AUTOENCODER, _FEWEST_FOR_AUTOENCODER = 128, 16
_KINDS = 32


def embedded_pictures() -> torch.Tensor:
    """Disjoint tiles of two libraries' sample photographs, as bytes: pictures x 3 x 32 x 32."""
    coloured = data.astronaut, data.chelsea, data.coffee, data.immunohistochemistry, data.rocket
    photographs = [*(load() for load in coloured), data.stereo_motorcycle()[0]]
    photographs += [color.gray2rgb(grey) for grey in (data.camera(), data.coins())]
    photographs += load_sample_images().images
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


class TestbedOptions(Options):
    """`--set testbed.KEY=VALUE`."""

    members: int = Field(64, ge=4, le=2000, description="half calibrate, half are evaluated")
    calibration_non_members: int = Field(140, ge=2, le=600)
    steps: int = Field(1500, ge=10, description="the denoiser's; fewer memorise less")
    autoencoder_steps: int = Field(1000, ge=10)
    fine_tune: bool = Field(False, description="the steps train a base, on the other pictures")
    epochs: int = Field(20, ge=1, description="of that fine-tuning")
    flow: bool = added(False, description="a transformer that trains by flow matching")


def deal(count: int, options: TestbedOptions, seed: int) -> dict[str, list[int]]:
    """The rows of each role. All are drawn alike, so only training tells them apart."""
    half = options.members // 2
    sizes = {
        "calibration/members": options.members - half,
        "evaluation/members": half,
        "calibration/non-members": options.calibration_non_members,
        "evaluation/non-members": half,
    }
    needed = sum(sizes.values()) + _FEWEST_FOR_AUTOENCODER
    if count < needed:
        raise InputError(
            f"The testbed needs {needed:,} different pictures, and there are {count:,}.",
            "Give more with --images, or lower --set testbed.members and "
            "--set testbed.calibration_non_members.",
        )
    order = derive_rng(seed, "testbed roles").permutation(count).tolist()
    roles = {}
    for role, size in (sizes | {"autoencoder": _MOST_FOR_AUTOENCODER, "unused": count}).items():
        roles[role], order = order[:size], order[size:]
    return roles


def kind_namer(pictures: torch.Tensor) -> Callable[[torch.Tensor], list[str]]:
    """Names the cluster of these that a picture's layout is in, so that the base reads prompts."""

    def layouts(pixels: torch.Tensor) -> object:
        return functional.adaptive_avg_pool2d(pixels, 4).flatten(1).cpu().numpy()

    clusters = KMeans(_KINDS, random_state=0).fit(layouts(pictures))
    return lambda pixels: [NAMES[-1 - kind] for kind in clusters.predict(layouts(pixels))]
