"""The loss gradients of one tensor, a matrix for each record, in the form that is cheapest to use.

A layer's gradient is the sum over positions of e a^T, with a its input and e the gradient at its
output. It need never be built: its product with a matrix D is the sum of e^T D a.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import one_hot

from cia_cli.signals.moments import TINY

RowMap = Callable[[torch.Tensor], torch.Tensor]
"""A linear map of the last axis."""

_MOST_OF_THE_USUAL = 2
# So many entries are built at a time, since the pages of a larger block would be fetched anew.
_BUILT_ON_CPU = 2**21


def wide(values: torch.Tensor) -> torch.Tensor:
    """Products may be in bfloat16. Each sums in float32, and so do the sums of their results."""
    return values.float() if values.dtype == torch.bfloat16 else values


@dataclass(frozen=True)
class Built:
    """Gradients as records x outputs x inputs."""

    matrices: torch.Tensor

    def __len__(self) -> int:
        return len(self.matrices)

    def scaled(self, scales: torch.Tensor) -> "Built":
        """Each record's gradient times its scale."""
        return Built(self.matrices * scales[:, None, None])

    def built(self) -> torch.Tensor:
        return self.matrices

    def squared_norms(self) -> torch.Tensor:
        return torch.square(wide(torch.linalg.vector_norm(self.matrices, dim=(1, 2))))

    def products(self, matrices: torch.Tensor) -> torch.Tensor:
        """Records x matrices."""
        return wide(matrices.flatten(1) @ self.matrices.flatten(1).T).T

    def mapped(self, outputs: RowMap, inputs: RowMap) -> "Built":
        return Built(outputs(inputs(self.matrices).mT).mT)

    def samples(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each record's rows, whose second moments are the gradients' along the two axes."""
        return self.matrices.mT, self.matrices

    def summed_squares(self) -> torch.Tensor:
        """Outputs x inputs: each entry's square, summed over the records."""
        return self.matrices.square().sum(dim=0)


@dataclass(frozen=True)
class Factors:
    """Gradients as a layer's `inputs` and the `errors` at its outputs.

    Both are records x positions x width. The methods are those of `Built`.
    """

    inputs: torch.Tensor
    errors: torch.Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def scaled(self, scales: torch.Tensor) -> "Factors":
        return Factors(self.inputs, self.errors * scales[:, None, None])

    def built(self) -> torch.Tensor:
        return self.errors.mT @ self.inputs

    def squared_norms(self) -> torch.Tensor:
        if self.inputs.shape[1] > 1 and self.is_long:
            return Built(self.built()).squared_norms()
        inputs, errors = wide(self.inputs), wide(self.errors)
        if inputs.shape[1] == 1:
            return torch.square(inputs.norm(dim=(1, 2)) * errors.norm(dim=(1, 2)))
        pairs = (inputs @ inputs.mT) * (errors @ errors.mT)
        return pairs.sum(dim=(1, 2)).clamp_min(0)

    def products(self, matrices: torch.Tensor) -> torch.Tensor:
        (records, positions, width), count = self.inputs.shape, len(matrices)
        # Building writes every entry to memory, which costs as much as many positions.
        if positions + 4 * count + 48 < positions * count or self.is_long:
            most = _BUILT_ON_CPU // (records * width) if matrices.is_cpu else matrices.shape[1]
            rows = max(most, 1)
            blocks = zip(self.errors.split(rows, dim=2), matrices.split(rows, dim=1), strict=True)
            parts = [Built(errors.mT @ self.inputs).products(own) for errors, own in blocks]
            return torch.stack(parts).sum(dim=0) if len(parts) > 1 else parts[0]
        projected = self.inputs @ matrices.flatten(0, 1).T
        each = projected.unflatten(2, matrices.shape[:2]).mul_(self.errors[:, :, None])
        return torch.sum(wide(each.sum(dim=3)), dim=1)

    def mapped(self, outputs: RowMap, inputs: RowMap) -> "Factors":
        return Factors(inputs(self.inputs), outputs(self.errors))

    def samples(self) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, errors = self.inputs, self.errors
        sizes = inputs.norm(dim=2, keepdim=True)
        if inputs.shape[1] > 1:
            # A transformer's first token has huge inputs, which whitening evens out.
            usual = sizes.where(sizes > 0, torch.nan).nanmedian(dim=1, keepdim=True).values
            sizes = sizes.clamp_max(_MOST_OF_THE_USUAL * usual.nan_to_num())
        return errors * sizes, inputs * errors.norm(dim=2, keepdim=True)

    def summed_squares(self) -> torch.Tensor:
        """With several positions, what their inputs share adds up, and the rest is independent."""
        inputs, errors = self.inputs, self.errors
        if inputs.shape[1] > 1:
            weights = errors.norm(dim=2)[:, None]
            shared = weights / weights.sum(dim=2, keepdim=True).clamp_min(TINY) @ inputs
            inputs = torch.cat([shared, inputs - shared], dim=1)
            errors = torch.cat([errors.sum(dim=1, keepdim=True), errors], dim=1)
        return errors.square().flatten(0, 1).T @ inputs.square().flatten(0, 1)

    @property
    def is_long(self) -> bool:
        """Whether the factors take more room than the matrices."""
        (positions, inputs), outputs = self.inputs.shape[1:], self.errors.shape[2]
        return positions * (inputs + outputs) > inputs * outputs


@dataclass(frozen=True)
class Lookups:
    """Gradients of a table: each position adds its `values` to the row that `rows` names.

    The methods are those of `Built`. Along the rows, maps and moments are diagonal.
    """

    rows: torch.Tensor
    values: torch.Tensor
    height: int

    def __len__(self) -> int:
        return len(self.rows)

    def scaled(self, scales: torch.Tensor) -> "Lookups":
        return Lookups(self.rows, self.values * scales[:, None, None], self.height)

    def built(self) -> torch.Tensor:
        tables = self.values.new_zeros(len(self.rows), self.height, self.values.shape[2])
        return tables.scatter_add_(1, self.rows[..., None].expand_as(self.values), self.values)

    def squared_norms(self) -> torch.Tensor:
        same = self.rows[:, :, None] == self.rows[:, None]
        values = wide(self.values)
        return ((values @ values.mT) * same).sum(dim=(1, 2)).clamp_min(0)

    def products(self, matrices: torch.Tensor) -> torch.Tensor:
        values = wide(self.values)
        return torch.stack([(m[self.rows] * values).sum(dim=(1, 2)) for m in matrices], dim=1)

    def mapped(self, outputs: RowMap, inputs: RowMap) -> "Lookups":
        scales = outputs(self.values.new_ones(self.height))[self.rows, None]
        return Lookups(self.rows, inputs(self.values) * scales, self.height)

    def samples(self) -> tuple[torch.Tensor, torch.Tensor]:
        squares = self.values.new_zeros(len(self), self.height)
        squares.scatter_add_(1, self.rows, self.values.square().sum(dim=2))
        return squares.sqrt()[:, None], self.values

    def summed_squares(self) -> torch.Tensor:
        table = self.values.new_zeros(self.height, self.values.shape[2])
        return table.index_add_(0, self.rows.flatten(), self.values.flatten(0, 1).square())


Gradients = Built | Factors | Lookups


def changed(gradients: Gradients, change: Callable[[Any], Any]) -> Gradients:
    """With that `change` made to each of their tensors."""
    tensors = {name: each for name, each in vars(gradients).items() if not isinstance(each, int)}
    return replace(gradients, **{name: change(each) for name, each in tensors.items()})


def smallest(gradients: Gradients) -> Gradients:
    """The same gradients, in the form that takes the least room."""
    is_long = isinstance(gradients, Factors) and gradients.is_long
    return Built(gradients.built()) if is_long else gradients


def added(parts: Sequence[Gradients]) -> Gradients:
    """The gradients of a tensor that is used several times: further uses are further positions."""
    if len(parts) == 1:
        return parts[0]
    tables = [part for part in parts if isinstance(part, Lookups)]
    if len(tables) == len(parts):
        rows = torch.cat([table.rows for table in tables], dim=1)
        return Lookups(rows, torch.cat([table.values for table in tables], dim=1), tables[0].height)
    factors = [part for part in parts if isinstance(part, Factors)]
    factors += [Factors(t.values, one_hot(t.rows, t.height).to(t.values)) for t in tables]
    if len(factors) < len(parts):
        return Built(torch.stack([part.built() for part in parts]).sum(dim=0))
    inputs = torch.cat([part.inputs for part in factors], dim=1)
    return Factors(inputs, torch.cat([part.errors for part in factors], dim=1))
