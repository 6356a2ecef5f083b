"""What the attacker's own records show: their gradients' moments, and BatchNorm's statistics."""

from collections.abc import Iterable

import torch
from torch import nn

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.core.weights import Weights
from cia_cli.signals.backward import Pass
from cia_cli.signals.factors import Gradients, Lookups
from cia_cli.signals.moments import TINY, Covariance
from cia_cli.signals.outputs import batches
from cia_cli.signals.whitening import OwnMoments
from cia_cli.tasks.catalogue import task_of

OWN_BATCH = 128
"""Fixed, so that `runtime.batch_size` changes neither the statistics nor the metrics."""
_FEWEST_ROWS, _ROWS_PER_INPUT = 4096, 4


def positions(probed: Pass, name: str) -> int:
    """How many rows of inputs one record gives."""
    first = next(probed.gradients(name))
    return max(len(first.samples()[1]) // len(first), 1)


def own_moments(
    probed: Pass, own: Records, runtime: Runtime, squares: bool
) -> dict[str, OwnMoments]:
    """Each record counts as much as it would in training."""
    sums = {name: _Sums(len(own), squares) for name in probed.tensors}
    for _, batch in batches(own, probed.batch_size(OWN_BATCH), runtime):
        forward = Pass(probed.network, probed.tensors, batch)
        for name, each in sums.items():
            scales = forward.scales.to(forward.outputs)
            for part in forward.gradients(name):
                each.add(part.scaled(scales[: len(part)]))
                scales = scales[len(part) :]
    return {name: sums.pop(name).moments() for name in list(sums)}


class _Sums:
    def __init__(self, records: int, squares: bool) -> None:
        self._records, self._is_table = records, False
        self._squares = torch.zeros(()) if squares else None
        self._waiting: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        self._sums: dict[int, Covariance] = {}
        self._generator = torch.Generator().manual_seed(0)

    def add(self, gradients: Gradients) -> None:
        self._is_table = isinstance(gradients, Lookups)
        if self._squares is not None:
            self._squares = self._squares + gradients.summed_squares()
        for axis, rows in enumerate(gradients.samples()):
            # A sample of the positions does as well as all of them.
            wanted = max(_ROWS_PER_INPUT * rows.shape[1], _FEWEST_ROWS)
            most = -(-wanted * len(gradients) // self._records)
            if len(rows) > most:
                rows = rows[torch.randperm(len(rows), generator=self._generator)[:most]]
            self._waiting[axis].append(rows)
            if sum(map(len, self._waiting[axis])) >= min(rows.shape[1], _FEWEST_ROWS) / 2:
                self._add_up(axis)

    def moments(self) -> OwnMoments:
        for axis in (0, 1):
            self._add_up(axis)
        squares = self._squares
        squares = None if squares is None else squares / squares.mean().clamp_min(TINY)
        return OwnMoments(self._sums[0], self._sums[1], squares)

    def _add_up(self, axis: int) -> None:
        """Many rows at a time: with few, adding the result would take longer than making it."""
        if waiting := self._waiting[axis]:
            new = Covariance.of(torch.cat(waiting), diagonal=self._is_table and axis == 0)
            self._sums[axis] = self._sums[axis] + new if axis in self._sums else new
            waiting.clear()


@torch.no_grad()
def fix_statistics(network: nn.Module, own: Records, later: Iterable[Weights]) -> None:
    """Gives BatchNorm the statistics of `own`, unless it is frozen in all the `later` models.

    A client normalises by its batch, and the running statistics lag far behind that. A batch of
    candidates would make one's score depend on the others, so fixed ones of own records stand in.
    """
    kind = nn.modules.batchnorm._BatchNorm
    layers = {name: each for name, each in network.named_modules() if isinstance(each, kind)}
    # Statistics that still have their first values stay at the clients, or are not kept at all.
    frozen = {
        f"{name}.running_mean": mean.cpu()
        for name, layer in layers.items()
        if (mean := layer.running_mean) is not None and mean.any()
    }
    for model in later if frozen else ():
        frozen = {n: mean for n, mean in frozen.items() if torch.allclose(mean, model[n].to(mean))}
        if not frozen:
            break
    live = [layer for name, layer in layers.items() if f"{name}.running_mean" not in frozen]
    for layer in live:
        layer.running_mean = torch.zeros(layer.num_features, device=own.labels.device)
        layer.running_var = torch.ones_like(layer.running_mean)
        layer.track_running_stats = True
        layer.train()
    whole = max(len(own) // OWN_BATCH, 1) if live else 0
    for count, batch in enumerate(own.batches(OWN_BATCH)[:whole], 1):
        for layer in live:
            layer.momentum = 1 / count
        task_of(network).forward(network, batch)
    network.eval()
