"""Takes out of an update what the attacker's own records explain of it.

Whitening along two axes leaves what records share as whole matrices, such as a common word. So the
update is regressed on the own records' gradients, and a record is matched with the residual.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from cia_cli.base.runtime import Runtime
from cia_cli.core.holding import Stored
from cia_cli.signals.factors import Gradients
from cia_cli.signals.moments import TINY, AxisMap, on_both_axes
from cia_cli.signals.passes import Batch, Passes
from cia_cli.signals.scratch import Scratch
from cia_cli.signals.viewed import Viewed
from cia_cli.signals.whitening import Metric

# A wider matrix has so many entries that a few thousand records explain next to none of it.
_WIDEST = 64
# In numbers: one tensor's gradients in memory, and all tensors' on the disk.
_MOST_IN_MEMORY, _MOST_ON_DISK = 2**28, 2**33
_RIDGE, _STEPS, _SETTLED = 0.1, 200, 1e-4


def is_worthwhile(metric: Metric) -> bool:
    is_narrow = min(metric.outputs.height, metric.inputs.width) <= _WIDEST
    return is_narrow and not metric.outputs.is_diagonal


@dataclass(eq=False)
class Deflation:
    """The own records' gradients of one tensor, in one metric."""

    tensor: str
    metric: Metric
    lengths: tuple[AxisMap, AxisMap]
    scratch: Scratch
    runtime: Runtime
    _parts: list[Stored] = field(default_factory=list)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.metric.outputs.height, self.metric.inputs.width])

    @cached_property
    def _steps(self) -> tuple[Metric, Metric]:
        """The metric as two: the maps that are made before the gradients are kept, and the rest.

        A wide map of the outputs would be dear. A narrow one would magnify their rounding.
        """
        metric = self.metric
        same = [AxisMap((torch.ones(n, device=self.runtime.device),)) for n in self.shape]
        is_narrow = self.shape[0] <= _WIDEST
        first, then = (metric.outputs, same[0]) if is_narrow else (same[0], metric.outputs)
        return Metric(first, metric.inputs), Metric(then, same[1], metric.weights)

    def rows(self, gradients: Gradients) -> Tensor:
        """As they are kept: at a length of 1."""
        squares = gradients.mapped(*self.lengths).squared_norms()
        unit = gradients.scaled(squares.clamp_min(TINY).rsqrt())
        first, _ = self._steps
        return unit.mapped(first.outputs, first.inputs).built().half().flatten(1)

    def add(self, rows: Tensor) -> None:
        self._parts.append(self.scratch.store(rows, self.runtime))

    def filters(self, updates: Tensor) -> Tensor:
        """As `Metric.filters`, of what the own records leave unexplained."""
        first, rest = self._steps
        mapped = on_both_axes(first.outputs, first.inputs, updates.to(self.runtime.device))
        none = mapped.new_empty(0, self.shape.numel())
        own = torch.cat([none, *(part() for part in self._parts)])

        def products(matrices: Tensor) -> Tensor:
            return rest.filters(matrices).flatten(1) @ own.T

        def summed(weights: Tensor) -> Tensor:
            return (weights @ own).view(mapped.shape)

        weights = _solved(lambda w: products(summed(w)) + _RIDGE * w, products(mapped))
        back = first.outputs.transposed(), first.inputs.transposed()
        return on_both_axes(*back, rest.filters(mapped - summed(weights))).contiguous()


def gather(deflations: Sequence[Deflation], passes: Passes, own: Viewed) -> None:
    """Gives them all the `own` records' gradients, from one pass."""
    if not (sizes := [each.shape.numel() for each in deflations]):
        return
    own = own.first(min(_MOST_ON_DISK // sum(sizes), _MOST_IN_MEMORY // max(sizes)))
    tensors = {each.tensor for each in deflations}

    def rows(batch: Batch) -> list[Tensor]:
        return [torch.cat(list(map(d.rows, batch.gradients(d.tensor)))) for d in deflations]

    for _, found in passes.over(own, tensors, rows, keep=False):
        for each, theirs in zip(deflations, found, strict=True):
            each.add(theirs)


def _solved(times: Callable[[Tensor], Tensor], wanted: Tensor) -> Tensor:
    """For each row, the x with `times(x) = wanted`, by conjugate gradients.

    That takes far less work than the products of all pairs of records would.
    """

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(dim=1, keepdim=True)

    scale = wanted.norm(dim=1, keepdim=True).clamp_min(TINY)
    found, left = torch.zeros_like(wanted), wanted / scale
    direction, size = left, dot(left, left)
    for _ in range(_STEPS):
        if (size < _SETTLED**2).all():
            break
        moved = times(direction)
        step = size / dot(direction, moved).clamp_min(TINY)
        found, left, before = found + step * direction, left - step * moved, size
        size = dot(left, left)
        direction = left + size / before.clamp_min(TINY) * direction
    return torch.mul(found, scale)
