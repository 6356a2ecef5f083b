"""The forms in which a training that augments may have seen a record."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from cia_cli.plugin import Recipe, Records, augmented_alike

Views = dict[str, Callable[[Records], Records]]
_VIEWS_DRAWN, _TRIED_ON = 64, 8


def views_of(recipe: Recipe, own: Records, most: int) -> Views:
    """Those few of many random views that come nearest to all the others."""
    if recipe.options.augment == "none":
        return {}
    tried, name = own[:_TRIED_ON].to(own.labels.device), recipe.options.augment
    drawn = [partial(augmented_alike, name, seed) for seed in range(_VIEWS_DRAWN)]
    shown = torch.stack([view(tried).stored.flatten().float() for view in drawn])
    distances = torch.cdist(shown, shown, compute_mode="donot_use_mm_for_euclid_dist")
    chosen: Views = {}
    nearest = torch.full((_VIEWS_DRAWN,), float(distances.max()) + 1)
    while len(chosen) < most and nearest.any():
        best = int(distances.minimum(nearest).sum(dim=1).argmin())
        chosen[f"{best} of {recipe.identity!r}"] = drawn[best]
        nearest = nearest.minimum(distances[best])
    return chosen


def guessed_views(recipe: Recipe, own: Records, most: int) -> Views:
    """Those of the commonest augmentations of pictures."""
    options = recipe.options.model_copy(update={"augment": "crop-flip"})
    return {"mirrored": mirrored, **views_of(replace(recipe, options=options), own, most - 1)}


def mirrored(batch: Records) -> Records:
    masks = batch.labels.ndim == 3
    labels = batch.labels.flip(-1) if masks else batch.labels
    return replace(batch.mapped(lambda stored: stored.flip(-1)), labels=labels)
