"""`training.augment`: a fresh view of each record in each step, from torch's global generator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product, starmap
from typing import Any

import torch
from torch import Tensor

from cia_cli.base.errors import InputError
from cia_cli.base.references import is_reference, load_reference, users_code
from cia_cli.core.crops import Crop, has_masks, margin, padded
from cia_cli.core.records import IGNORED, Records

AUGMENT_FLAG = "--set training.augment=REF"


def augmented(name: str, batch: Records) -> Records:
    """Each record gets a draw of its own."""
    if name == "none" or not len(batch):
        return batch
    if is_reference(name):
        return _by_users_code(name, load_reference(name, AUGMENT_FLAG), batch)
    return _moved(batch, _drawn(name, batch))


def possible_views(name: str, like: Records, draws: int) -> list[Callable[[Records], Records]]:
    """Every view that the `training.augment` of that `name` can make of records `like` these.

    Of a user's own function there are so many `draws`. A view treats all records alike, whatever
    their batch. Pictures that stream stay so, and are changed as they are decoded.
    """
    if name == "none":
        return []
    if is_reference(name):
        return [partial(_by_one_draw, name, seed) for seed in range(draws)]
    _require_pictures(name, like)
    margins = map(margin, like.shape[1:])
    starts = (range(2 * each + 1) if name == "crop-flip" else [each] for each in margins)
    return list(starmap(Crop, product((False, True), *starts)))


def _by_one_draw(name: str, seed: int, batch: Records) -> Records:
    transform = partial(_seeded, seed, load_reference(name, AUGMENT_FLAG))
    if has_masks(batch):
        return _by_users_code(name, transform, batch)
    return batch.mapped(partial(_one_by_one, name, transform))


def _seeded(seed: int, function: Callable[..., Any], *given: Any) -> Any:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return function(*given)


def _require_pictures(name: str, batch: Records) -> None:
    if len(batch.shape) != 3:
        raise InputError(
            f"training.augment={name} is for pictures, and the records have shape {batch.shape}.",
            "Leave it out, or name your own function as path.py:name.",
        )
    if has_masks(batch) and batch.labels.shape[1:] != batch.shape[1:]:
        raise InputError(
            f"training.augment={name} needs masks of their pictures' size.",
            "Bring them and the pictures to one size, such as with --set data.size=64.",
        )


def _drawn(name: str, batch: Records) -> Tensor:
    """For each record: the rows and then the columns that its view shows of the padded picture.

    A view takes its top, its left and its flip from the generator in turn, as torchvision's
    RandomCrop and RandomHorizontalFlip do. Stored runs are played again by those draws.
    """
    _require_pictures(name, batch)
    count, state, crops, lines = len(batch), torch.get_rng_state(), name == "crop-flip", []
    shape = count, 3 if crops else 1
    for axis, side in enumerate(batch.shape[1:]):
        start: Tensor | int = margin(side)
        if crops:
            # Each number takes one word of the generator, so the same words are read in each way.
            start = torch.randint(2 * margin(side) + 1, shape)[:, axis, None]
            torch.set_rng_state(state)
        lines.append(start + torch.arange(side).expand(count, -1))
    (rows, columns), flipped = lines, torch.rand(shape)[:, -1:] < 0.5
    return torch.cat([rows, columns.flip(1).where(flipped, columns)], dim=1)


def _moved(batch: Records, lines: Tensor) -> Records:
    # Only CUDA is known to have read the source by the time that such a copy returns.
    lines = lines.to(batch.labels.device, non_blocking=batch.labels.is_cuda)
    moved = replace(batch, stored=_shown(lines, 0, batch.stored))
    if has_masks(batch):
        return replace(moved, labels=_shown(lines, IGNORED, batch.labels[:, None])[:, 0])
    return moved


def _shown(lines: Tensor, fill: int, pictures: Tensor) -> Tensor:
    (count, channels, height, _), whole = pictures.shape, padded(pictures, fill)
    rows = lines[:, None, :height, None].expand(count, channels, height, whole.shape[3])
    return whole.gather(2, rows).gather(3, lines[:, None, None, height:].expand(pictures.shape))


def _by_users_code(name: str, transform: Any, batch: Records) -> Records:
    if not has_masks(batch):
        return replace(batch, stored=_one_by_one(name, transform, batch.stored))
    from torchvision.tv_tensors import Image, Mask

    # It gets a picture and its mask, as torchvision's v2 transforms take them.
    stored, masks = batch.stored.clone(), batch.labels.clone()
    with users_code(f"The augmentation {name}", "It must take and give a picture and its mask."):
        for row in range(len(batch)):
            stored[row], masks[row] = transform(Image(stored[row]), Mask(masks[row]))
    return replace(batch, stored=stored, labels=masks)


def _one_by_one(name: str, transform: Any, stored: Tensor) -> Tensor:
    """A transform gets one record as it is stored: a picture as bytes, channels first."""
    with users_code(f"The augmentation {name}", "It must keep a record's shape and type."):
        views = torch.stack([torch.as_tensor(transform(record)) for record in stored.clone()])
        if (views.shape, views.is_floating_point()) != (stored.shape, stored.is_floating_point()):
            made, given = (f"{each.dtype} {tuple(each.shape[1:])}" for each in (views, stored))
            raise ValueError(f"it made {made} of {given}")
    return views.to(stored.device, stored.dtype)
