"""The forms in which a training that augments may have seen a record."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from cia_cli.plugin import Recipe, Records, possible_views

Views = dict[str, Callable[[Records], Records]]
_COMPARED, _TRIED_ON = 64, 8


def views_of(recipe: Recipe, own: Records, most: int) -> Views:
    """All the views, or those few of many random ones that come nearest to all the others."""
    possible = possible_views(recipe.options.augment, own, _COMPARED)
    places = np.random.default_rng(0).permutation(len(possible))[: max(most, _COMPARED)]
    # Few are worth choosing well, and draws of the user's own function may repeat each other.
    if 0 < len(places) <= _COMPARED:
        tried = own[:_TRIED_ON].to(own.labels.device)
        shown = torch.stack([possible[place](tried).stored.flatten().float() for place in places])
        places = places[_central(shown, most)]
    return {f"{place} of {recipe.identity!r}": possible[place] for place in places}


def _central(points: torch.Tensor, most: int) -> list[int]:
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    chosen, nearest = list[int](), torch.full((len(points),), float(distances.max()) + 1)
    while len(chosen) < most and nearest.any():
        chosen.append(int(distances.minimum(nearest).sum(dim=1).argmin()))
        nearest = nearest.minimum(distances[chosen[-1]])
    return chosen


def guessed_views(recipe: Recipe, own: Records, most: int) -> Views:
    """Those of the commonest augmentations of pictures. The plain mirror image is always one."""
    cropping, flipping = (
        replace(recipe, options=recipe.options.model_copy(update={"augment": name}))
        for name in ("crop-flip", "flip")
    )
    crops = views_of(cropping, own, max(most - 2, 0))
    return crops | {n: v for n, v in views_of(flipping, own, 2).items() if v not in crops.values()}


def mirrored(batch: Records) -> Records:
    masks = batch.labels.ndim == 3
    labels = batch.labels.flip(-1) if masks else batch.labels
    return replace(batch.mapped(lambda stored: stored.flip(-1)), labels=labels)
