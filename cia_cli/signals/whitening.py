"""The metric in which a dense layer's updates look like white noise.

An update is a sum of outer products e a^T, one for each record and step. Most of it lies in the
few directions of a and of e that all records share, and those drown what one record adds. The
updates' own covariances along both axes show which directions they are.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from cia_cli.signals.factors import Outer

# Of the mean variance. Directions that no update has would otherwise weigh without limit.
_INPUT_DAMPING, _OUTPUT_DAMPING = 1e-3, 1e-2
# A wider axis is whitened in blocks, since a covariance grows with the square of its width.
_WIDEST_BLOCK = 2048
_TINY = 1e-20

Matrices = dict[str, torch.Tensor]
"""One update, by layer."""


@dataclass(frozen=True)
class Axis:
    blocks: tuple[torch.Tensor, ...]

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        parts = zip(_split(rows), self.blocks, strict=True)
        return torch.cat([part @ block for part, block in parts], dim=1)


@dataclass(frozen=True)
class Metric:
    inputs: Axis
    outputs: Axis

    def of_update(self, matrix: torch.Tensor) -> torch.Tensor:
        return self.outputs(self.inputs(_unit(matrix)).T).T

    def of_gradients(self, gradients: Outer) -> Outer:
        return Outer(self.inputs(gradients.inputs), self.outputs(gradients.errors))


def fit_metrics(updates: Callable[[], Iterable[Matrices]]) -> dict[str, Metric]:
    """One for each layer that some update changes. It reads the updates twice, one at a time."""
    inputs = _fit_axes(({n: _unit(m) for n, m in u.items()} for u in updates()), _INPUT_DAMPING)
    columns = ({n: axis(_unit(u[n])).T for n, axis in inputs.items()} for u in updates())
    return {n: Metric(inputs[n], axis) for n, axis in _fit_axes(columns, _OUTPUT_DAMPING).items()}


def _fit_axes(samples: Iterable[Matrices], damping: float) -> dict[str, Axis]:
    """For each layer, the map that gives the rows of its matrices unit covariance."""
    sums: dict[str, list[torch.Tensor]] = {}
    counts: dict[str, int] = {}
    for sample in samples:
        for name, rows in sample.items():
            parts = _split(rows)
            sums.setdefault(name, [part.new_zeros(part.shape[1], part.shape[1]) for part in parts])
            counts[name] = counts.get(name, 0) + len(rows)
            for total, part in zip(sums[name], parts, strict=True):
                total.addmm_(part.T, part)
    axes = {}
    for name, blocks in sums.items():
        if level := float(torch.cat([block.diagonal() for block in blocks]).mean()):
            roots = (_inverse_root(block, damping * level) for block in blocks)
            axes[name] = Axis(tuple(root * counts[name] ** 0.5 for root in roots))
    return axes


def _inverse_root(covariance: torch.Tensor, ridge: float) -> torch.Tensor:
    identity = torch.eye(len(covariance), dtype=torch.float64)
    upper = torch.linalg.cholesky(covariance.cpu().double() + ridge * identity, upper=True)
    inverse: torch.Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse.to(covariance)


def _split(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return rows.tensor_split(-(-rows.shape[1] // _WIDEST_BLOCK), dim=1)


def _unit(matrix: torch.Tensor) -> torch.Tensor:
    """Every client has the same say, however far it moved."""
    return matrix / matrix.square().sum().sqrt().clamp_min(_TINY)
