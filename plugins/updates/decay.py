"""Takes weight decay out of an update.

Decay adds a multiple of the starting weights. That hides nothing, since the attacker knows them,
but left in, it fills the quiet directions on which whitening relies.
"""

from collections.abc import Callable

import torch

Weights = dict[str, torch.Tensor]

_STRIDE = 7
# Of the update's length. Less than this is taken for the estimate's own error.
_LEAST_SHARE = 0.1


def without_decay(start: Weights, load: Callable[[], Weights]) -> Callable[[], Weights]:
    """The loader of the model that `load` gives, as if its weights had not been shrunk."""
    end = load()
    # Matrices only: BatchNorm's statistics do not decay, and move far more than weights.
    names = [name for name, each in start.items() if each.ndim > 1 and each.is_floating_point()]
    before, after = (torch.cat([m[n].flatten()[::_STRIDE] for n in names]) for m in (start, end))
    change = before - after
    # The records move most weights little, and either way, so the median sees only the decay.
    shrinkage = float((change / before).nanmedian())
    if not shrinkage * before.norm() > _LEAST_SHARE * change.norm():
        return load
    return lambda: {name: weights + shrinkage * start[name] for name, weights in load().items()}
