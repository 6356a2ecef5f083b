"""`training.augment`: a fresh view of each record in each step, from torch's global generator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cia_cli.base.errors import InputError
from cia_cli.base.references import is_reference, load_reference, users_code
from cia_cli.core.records import Records

AUGMENT_FLAG = "--set training.augment=REF"
_PADDING = 8
"""A side is padded by this fraction of it: 4 pixels of CIFAR's 32."""


def augmented(name: str, batch: Records) -> Records:
    """A transform gets one record as it is stored: a picture as bytes, channels first."""
    if name == "none" or not len(batch):
        return batch
    stored = batch.stored
    transform = (
        load_reference(name, AUGMENT_FLAG) if is_reference(name) else _built_in(name, stored.shape)
    )
    with users_code(f"The augmentation {name}", "It must keep a record's shape and type."):
        views = torch.stack([torch.as_tensor(transform(record)) for record in stored.clone()])
        if (views.shape, views.is_floating_point()) != (stored.shape, stored.is_floating_point()):
            made, given = (f"{each.dtype} {tuple(each.shape[1:])}" for each in (views, stored))
            raise ValueError(f"it made {made} of {given}")
    return replace(batch, stored=views.to(stored))


def _built_in(name: str, shape: Sequence[int]) -> Any:
    from torchvision.transforms import v2

    if len(shape) != 4:
        raise InputError(
            f"training.augment={name} is for pictures, and the records have shape {(*shape[1:],)}.",
            "Leave it out, or name your own function as path.py:name.",
        )
    padding = [max(side // _PADDING, 1) for side in reversed(shape[2:])]
    crop = [v2.RandomCrop(tuple(shape[2:]), padding)] if name == "crop-flip" else []
    return v2.Compose([*crop, v2.RandomHorizontalFlip()])
