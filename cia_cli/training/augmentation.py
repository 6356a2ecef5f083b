"""`training.augment`: a fresh view of each record in each step, from torch's global generator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.references import is_reference, load_reference, users_code
from cia_cli.core.records import IGNORED, Records

AUGMENT_FLAG = "--set training.augment=REF"
_PADDING = 8
"""A side is padded by this fraction of it: 4 pixels of CIFAR's 32."""


def augmented(name: str, batch: Records) -> Records:
    """A transform gets one record as it is stored: a picture as bytes, channels first."""
    if name == "none" or not len(batch):
        return batch
    stored, own = batch.stored, is_reference(name)
    transform = load_reference(name, AUGMENT_FLAG) if own else _built_in(name, stored.shape)
    if batch.labels.ndim == 3:
        return _with_masks(name, transform, batch)
    with users_code(f"The augmentation {name}", "It must keep a record's shape and type."):
        views = torch.stack([torch.as_tensor(transform(record)) for record in stored.clone()])
        if (views.shape, views.is_floating_point()) != (stored.shape, stored.is_floating_point()):
            made, given = (f"{each.dtype} {tuple(each.shape[1:])}" for each in (views, stored))
            raise ValueError(f"it made {made} of {given}")
    return replace(batch, stored=views.to(stored))


def _with_masks(name: str, transform: Any, batch: Records) -> Records:
    """A transform gets a picture and its mask, as torchvision's v2 transforms take them."""
    from torchvision.tv_tensors import Image, Mask

    stored, masks = batch.stored.clone(), batch.labels.clone()
    with users_code(f"The augmentation {name}", "It must take and give a picture and its mask."):
        for row in range(len(batch)):
            stored[row], masks[row] = transform(Image(stored[row]), Mask(masks[row]))
    return replace(batch, stored=stored, labels=masks)


def _built_in(name: str, shape: Sequence[int]) -> Any:
    from torchvision.transforms import v2
    from torchvision.tv_tensors import Mask

    if len(shape) != 4:
        raise InputError(
            f"training.augment={name} is for pictures, and the records have shape {(*shape[1:],)}.",
            "Leave it out, or name your own function as path.py:name.",
        )
    padding = [max(side // _PADDING, 1) for side in reversed(shape[2:])]
    fill: dict[Any, Any] = {Mask: IGNORED, "others": 0}
    crop = [v2.RandomCrop(tuple(shape[2:]), padding, fill=fill)] if name == "crop-flip" else []
    return v2.Compose([*crop, v2.RandomHorizontalFlip()])
