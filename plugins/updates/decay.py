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
    # Frozen tensors do not decay, though averaging may round them.
    floats = (name for name, each in start.items() if each.is_floating_point())
    moved = [n for n in floats if not torch.allclose(_some(start[n]), _some(end[n]), 1e-6, 0)]
    # Matrices only: BatchNorm's statistics do not decay, and move far more than weights.
    if not (names := [name for name in moved if start[name].ndim > 1]):
        return load
    before, after = (torch.cat([_some(model[name]) for name in names]) for model in (start, end))
    change = before - after
    # The records move most weights little, and either way, so the median sees only the decay.
    shrinkage = float((change / before).nanmedian())
    if not shrinkage * before.norm() > _LEAST_SHARE * change.norm():
        return load
    return lambda: {n: w + shrinkage * start[n] if n in moved else w for n, w in load().items()}


def _some(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[::_STRIDE]
