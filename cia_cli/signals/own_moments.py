"""What the gradients of the attacker's own records look like, tensor by tensor."""

from collections.abc import Iterable

import torch

from cia_cli.signals.backward import Pass
from cia_cli.signals.factors import Gradients, Lookups
from cia_cli.signals.moments import TINY, Covariance
from cia_cli.signals.whitening import OwnMoments

_FEWEST_RECORDS, _FEWEST_ROWS = 500, 4096
_ROWS_PER_INPUT = 4


def records_needed(probed: Pass, names: Iterable[str]) -> int:
    """Enough for two rows to each entry of the widest input."""
    return max(_FEWEST_RECORDS, *(2 * probed.shape(n)[1] // positions(probed, n) for n in names))


def positions(probed: Pass, name: str) -> int:
    """How many rows of inputs one record gives."""
    first = next(probed.gradients(name))
    return max(len(first.samples()[1]) // len(first), 1)


def own_moments(
    passes: Iterable[Pass], names: Iterable[str], records: int, squares: bool
) -> dict[str, OwnMoments]:
    """Over `passes` of so many `records` in all. Each counts as much as it would in training."""
    sums = {name: _Sums(records, squares) for name in names}
    for forward in passes:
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
