"""Takes out of an update what the attacker's own records explain of it.

Whitening along two axes leaves what records share as whole matrices, such as a common word. So the
update is regressed on the own records' gradients, and a record is matched with the residual.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cia_cli.base.runtime import Runtime
from cia_cli.core.records import Records
from cia_cli.signals.backward import Pass
from cia_cli.signals.factors import Gradients
from cia_cli.signals.moments import TINY, AxisMap
from cia_cli.signals.outputs import batches
from cia_cli.signals.own_moments import OWN_BATCH
from cia_cli.signals.passes import Scratch
from cia_cli.signals.whitening import Metric

# A wider matrix has so many entries that a few thousand records explain next to none of it.
_WIDEST = 64
# In numbers: one tensor's gradients in memory, and all tensors' on the disk.
_MOST_IN_MEMORY, _MOST_ON_DISK = 2**28, 2**33
_RIDGE, _STEPS, _SETTLED = 0.1, 25, 1e-4


@dataclass(eq=False)
class Deflation:
    """The own records' gradients of one tensor, in one metric."""

    tensor: str
    metric: Metric
    lengths: tuple[AxisMap, AxisMap]
    scratch: Scratch
    _parts: list[int] = field(default_factory=list)
    """The number of records in each part that the `scratch` holds."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.metric.outputs.height, self.metric.inputs.width])

    @property
    def is_worthwhile(self) -> bool:
        return min(self.shape) <= _WIDEST and not self.metric.outputs.is_diagonal

    def add(self, gradients: Gradients) -> None:
        """They are kept at a length of 1, with their inputs mapped."""
        if (sum(self._parts) + len(gradients)) * self.shape.numel() > _MOST_IN_MEMORY:
            return
        squares = gradients.mapped(*self.lengths).squared_norms()
        unit = gradients.scaled(squares.clamp_min(TINY).rsqrt())
        key = self, len(self._parts)
        self.scratch.put(key, unit.mapped(torch.clone, self.metric.inputs).built().half().cpu())
        self._parts += [len(gradients)] * (key in self.scratch)

    def filters(self, updates: Tensor) -> Tensor:
        """As `Metric.filters`, of what the own records leave unexplained."""
        mapped = self.metric.inputs(updates)
        rest = replace(self.metric, inputs=AxisMap((mapped.new_ones(self.shape[1]),)))
        own = mapped.new_empty(sum(self._parts), self.shape.numel())
        for place, rows in enumerate(own.split(self._parts) if self._parts else ()):
            self.scratch.read((self, place), part := torch.empty(rows.shape, dtype=torch.float16))
            rows.copy_(part)

        def products(matrices: Tensor) -> Tensor:
            return rest.filters(matrices).flatten(1) @ own.T

        def summed(weights: Tensor) -> Tensor:
            return (weights @ own).view(mapped.shape)

        weights = _solved(lambda w: products(summed(w)) + _RIDGE * w, products(mapped))
        return self.metric.inputs.transposed()(rest.filters(mapped - summed(weights))).contiguous()


def gather(deflations: Sequence[Deflation], probed: Pass, own: Records, runtime: Runtime) -> None:
    """Gives them all the `own` records' gradients, from one pass."""
    most = _MOST_ON_DISK // max(sum(each.shape.numel() for each in deflations), 1)
    tensors = {each.tensor: probed.tensors[each.tensor] for each in deflations}
    for _, batch in batches(own[: most * bool(tensors)], probed.batch_size(OWN_BATCH), runtime):
        forward = Pass(probed.network, tensors, batch)
        for each in deflations:
            for part in forward.gradients(each.tensor):
                each.add(part)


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
