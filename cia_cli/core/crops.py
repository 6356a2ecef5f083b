"""The crops and flips that `training.augment` can make of a picture."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from cia_cli.core.records import IGNORED, Records

_PADDING = 8
"""A side is padded by this fraction of it: 4 pixels of CIFAR's 32."""


def margin(side: int) -> int:
    return max(side // _PADDING, 1)


def padded(pictures: Tensor, fill: int = 0) -> Tensor:
    height, width = pictures.shape[-2:]
    return nn.functional.pad(pictures, [margin(width)] * 2 + [margin(height)] * 2, value=fill)


def has_masks(batch: Records) -> bool:
    return batch.labels.ndim == 3


@dataclass(frozen=True)
class Crop:
    """One view: a window in the padded picture, or in its mirror image."""

    mirrored: bool
    top: int
    left: int

    def __call__(self, batch: Records) -> Records:
        labels = self._of(batch.labels, IGNORED) if has_masks(batch) else batch.labels
        return replace(batch.mapped(self._of), labels=labels)

    def _of(self, pictures: Tensor, fill: int = 0) -> Tensor:
        height, width = pictures.shape[-2:]
        whole = padded(pictures.flip(-1) if self.mirrored else pictures, fill)
        return whole.narrow(-2, self.top, height).narrow(-1, self.left, width).contiguous()
