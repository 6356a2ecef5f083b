"""What the attacker's own records show: their gradients' moments, and BatchNorm's statistics."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.weights import Weights
from cia_cli.signals.factors import Gradients, Lookups
from cia_cli.signals.moments import TINY, Covariance
from cia_cli.signals.passes import Batch, Passes
from cia_cli.signals.viewed import Viewed
from cia_cli.signals.whitening import OwnMoments
from cia_cli.tasks.catalogue import task_of

OWN_BATCH = 128
"""Of BatchNorm's statistics. It is fixed, so that the memory budget changes no score."""
_FEWEST_ROWS, _ROWS_PER_INPUT = 4096, 4
# The many small steps of a metric's fit take a GPU longer than a processor, up to this width.
_WIDEST_ON_CPU = 512


def own_moments(
    passes: Passes, own: Viewed, tensors: Collection[str], squares: bool
) -> dict[str, OwnMoments]:
    """Each record counts as much as it would in training, and the same in any batch."""
    sums, device = {name: _Sums(len(own), squares) for name in tensors}, passes.runtime.device
    draws = torch.rand(len(own), generator=torch.Generator().manual_seed(0))

    def samples(batch: Batch) -> dict[str, _Sums]:
        """Apart from the sums, which a batch that runs out of memory must leave as they were."""
        both = torch.stack([batch.scales.float(), draws[batch.places]]).to(device)
        found = {name: _Sums(len(own), squares) for name in tensors}
        for name, each in found.items():
            first = 0
            for part in batch.gradients(name):
                scales, offsets = both[:, first : (first := first + len(part))]
                each.sample(part.scaled(scales), offsets)
        return found

    for _, found in passes.over(own, tensors, samples, as_factors=True):
        for name, each in sums.items():
            each.add(found.pop(name))
    is_wide = {name: max(passes.survey.matrices[name].shape) > _WIDEST_ON_CPU for name in sums}
    homes = {name: device if is_wide[name] else torch.device("cpu") for name in sums}
    return {name: sums.pop(name).moments().to(home) for name, home in homes.items()}


class _Sums:
    def __init__(self, records: int, squares: bool) -> None:
        self._records, self._is_table, self._wants_squares = records, False, squares
        self._squares: torch.Tensor | None = None
        self._waiting: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        self._sums: dict[int, Covariance] = {}

    def sample(self, gradients: Gradients, offsets: torch.Tensor) -> None:
        """`offsets`, from 0 to 1, say which of each record's rows are taken."""
        self._is_table = isinstance(gradients, Lookups)
        if self._wants_squares:
            self._add_squares(gradients.summed_squares())
        for axis, rows in enumerate(gradients.samples()):
            # A sample of the positions does as well as all of them.
            _, count, width = rows.shape
            most = -(-max(_ROWS_PER_INPUT * width, _FEWEST_ROWS) // self._records)
            if count > most:
                steps = torch.arange(most, device=rows.device) + offsets[:, None]
                taken = (steps * (count / most)).long().clamp_max(count - 1)
                rows = rows.gather(1, taken[..., None].expand(-1, -1, width))
            self._waiting[axis].append(rows.flatten(0, 1))

    def add(self, sampled: "_Sums") -> None:
        self._is_table = sampled._is_table
        if sampled._squares is not None:
            self._add_squares(sampled._squares)
        for axis, waiting in enumerate(self._waiting):
            waiting += sampled._waiting[axis]
            if sum(map(len, waiting)) >= min(waiting[0].shape[1], _FEWEST_ROWS) / 2:
                self._add_up(axis)

    def moments(self) -> OwnMoments:
        for axis in (0, 1):
            self._add_up(axis)
        squares = self._squares
        squares = None if squares is None else squares / squares.mean().clamp_min(TINY)
        return OwnMoments(self._sums[0], self._sums[1], squares)

    def _add_squares(self, new: torch.Tensor) -> None:
        self._squares = new if self._squares is None else self._squares.add_(new)

    def _add_up(self, axis: int) -> None:
        """Many rows at a time: with few, adding the result would take longer than making it."""
        if waiting := self._waiting[axis]:
            new = Covariance.of(torch.cat(waiting), diagonal=self._is_table and axis == 0)
            self._sums[axis] = self._sums[axis] + new if axis in self._sums else new
            waiting.clear()


def live_statistics(network: nn.Module, model: Weights, later: Iterable[Weights]) -> list[str]:
    """The names of the BatchNorm layers, but for those frozen in all the `later` models."""
    kind = nn.modules.batchnorm._BatchNorm
    layers = [name for name, each in network.named_modules() if isinstance(each, kind)]
    # Statistics that still have their first values stay at the clients, or are not kept at all.
    means = (f"{name}.running_mean" for name in layers)
    frozen = {name: model[name] for name in means if name in model and model[name].any()}
    for other in later if frozen else ():
        frozen = {n: mean for n, mean in frozen.items() if torch.allclose(mean, other[n].to(mean))}
        if not frozen:
            break
    return [name for name in layers if f"{name}.running_mean" not in frozen]


@torch.no_grad()
def fix_statistics(network: nn.Module, live: Iterable[str], own: Viewed, runtime: Runtime) -> None:
    """Gives those BatchNorm layers the statistics of `own`.

    A client normalises by its batch, and the running statistics lag far behind that. A batch of
    candidates would make one's score depend on the others, so fixed ones of own records stand in.
    """
    layers: list[Any] = [network.get_submodule(name) for name in live]
    for layer in layers:
        layer.running_mean = torch.zeros(layer.num_features, device=runtime.device)
        layer.running_var = torch.ones_like(layer.running_mean)
        layer.track_running_stats = True
        layer.train()
    for count in range(max(len(own) // OWN_BATCH, 1) if layers else 0):
        for layer in layers:
            layer.momentum = 1 / (count + 1)
        places = np.arange(len(own))[count * OWN_BATCH :][:OWN_BATCH]
        task_of(network).forward(network, own.batch(places, runtime.device)[1])
    network.eval()
