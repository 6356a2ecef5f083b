"""Latents as sequences of 2 x 2 patches, which is how FLUX and Qwen-Image take them."""

from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle


def packed(latents: Tensor) -> Tensor:
    return pixel_unshuffle(latents, 2).flatten(2).mT


def unpacked(patches: Tensor, like: Tensor) -> Tensor:
    return pixel_shuffle(
        patches.mT.reshape(len(like), -1, like.shape[2] // 2, like.shape[3] // 2), 2
    )
