"""Second moments of a tensor's gradients along its two axes, and the maps that even them out."""

from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.linalg.lapack import strtri

# A wider axis is taken in blocks, since a covariance grows with the square of its width.
_WIDEST_BLOCK = 2560
TINY = 1e-30


@dataclass(frozen=True)
class AxisMap:
    """A block-diagonal matrix, by which rows are multiplied. A vector stands for a diagonal."""

    blocks: tuple[torch.Tensor, ...]

    @property
    def is_diagonal(self) -> bool:
        return self.blocks[0].ndim == 1

    @property
    def height(self) -> int:
        """The length of the rows that it takes."""
        return sum(map(len, self.blocks))

    @property
    def width(self) -> int:
        """The length of the rows that it gives."""
        return sum(block.shape[-1] for block in self.blocks)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self.is_diagonal:
            return rows * self.blocks[0]
        # On a transposed stack, torch would copy the matrix once for each of its members.
        rows = rows.contiguous()
        if len(self.blocks) == 1:
            return rows @ self.blocks[0]
        parts = rows.split([len(block) for block in self.blocks], dim=-1)
        return torch.cat([p @ block for p, block in zip(parts, self.blocks, strict=True)], dim=-1)

    def to(self, device: torch.device) -> "AxisMap":
        return AxisMap(tuple(block.to(device) for block in self.blocks))

    def transposed(self) -> "AxisMap":
        return AxisMap(tuple(block.t() for block in self.blocks))

    def scaled(self, scales: torch.Tensor) -> "AxisMap":
        """This map, and then a scale for each direction."""
        parts = scales.split([block.shape[-1] for block in self.blocks])
        return AxisMap(tuple(block * part for block, part in zip(self.blocks, parts, strict=True)))

    def sketched(self, width: int) -> "AxisMap":
        """A map to so few numbers that keeps lengths to about 1 / sqrt(2 width) of themselves."""
        if (full := self.width) <= 2 * width or self.is_diagonal:
            return self
        drawn = torch.randn(width, full, generator=torch.Generator().manual_seed(full))
        return AxisMap((self.transposed()(drawn.to(self.blocks[0]) / width**0.5).T,))


def on_both_axes(outputs: AxisMap, inputs: AxisMap, matrices: torch.Tensor) -> torch.Tensor:
    return outputs(inputs(matrices).mT).mT


@dataclass(frozen=True)
class Covariance:
    """Sums of outer products of rows, in blocks. A vector stands for a diagonal."""

    blocks: tuple[torch.Tensor, ...]

    @classmethod
    def of(cls, rows: torch.Tensor, diagonal: bool = False) -> "Covariance":
        rows = rows.flatten(0, -2)
        if diagonal:
            return cls((rows.square().sum(dim=0),))
        parts = rows.tensor_split(-(-rows.shape[1] // _WIDEST_BLOCK), dim=1)
        return cls(tuple(map(gram, parts)))

    def __add__(self, other: "Covariance") -> "Covariance":
        return Covariance(tuple(a + b for a, b in zip(self.blocks, other.blocks, strict=True)))

    @property
    def is_diagonal(self) -> bool:
        return self.blocks[0].ndim == 1

    def to(self, device: torch.device) -> "Covariance":
        return Covariance(tuple(block.to(device) for block in self.blocks))

    @property
    def variances(self) -> torch.Tensor:
        return torch.cat([b if self.is_diagonal else b.diagonal() for b in self.blocks])

    def normalised(self) -> "Covariance":
        """With a mean variance of 1, unless all are 0."""
        level = self.variances.mean().clamp_min(TINY)
        return Covariance(tuple(block / level for block in self.blocks))

    def within(self, directions: torch.Tensor) -> "Covariance":
        """Of the rows' products with those `directions`, which are columns."""
        return Covariance((AxisMap(self.blocks)(directions.T) @ directions,))

    def standardised(self, damping: float) -> tuple[torch.Tensor, "Covariance"]:
        """The scales that even out the variances, and the covariance after them."""
        even = self.normalised()
        scales = (even.variances + damping).rsqrt()
        parts = zip(even.blocks, scales.split([len(b) for b in self.blocks]), strict=True)
        blocks = tuple(b * s * (s[:, None] if b.ndim > 1 else s) for b, s in parts)
        return scales, Covariance(blocks)

    def whitener(self, damping: float) -> AxisMap:
        """The map that evens out the rows, up to a ridge of `damping` times the mean variance."""
        if damping not in self._whiteners:
            blocks = self.normalised().blocks
            self._whiteners[damping] = AxisMap(tuple(_inverse_root(b, damping) for b in blocks))
        return self._whiteners[damping]

    @cached_property
    def _whiteners(self) -> dict[float, AxisMap]:
        """The own records' covariance serves every attack, and an adapter's every round."""
        return {}

    @cached_property
    def principal_axes(self) -> tuple[torch.Tensor, AxisMap]:
        """The variances, with a mean of 1, and the rotation onto their directions."""
        blocks = self.normalised().blocks
        if self.is_diagonal:
            return blocks[0], AxisMap((torch.ones_like(blocks[0]),))
        # The ridge keeps the solver from stalling on the many exact zeros of dead units.
        ridged = (b + 1e-6 * torch.eye(len(b), device=b.device) for b in blocks)
        variances, directions = zip(*map(torch.linalg.eigh, ridged), strict=True)
        return torch.cat(variances).clamp_min(0), AxisMap(directions)


def gram(rows: torch.Tensor) -> torch.Tensor:
    """The products of all pairs of columns."""
    if not rows.is_cpu:
        return rows.T @ rows
    # NumPy sees that the result is symmetric, and does half the work.
    values = (rows if rows.T.is_contiguous() else rows.contiguous()).numpy()
    return torch.from_numpy(values.T @ values)


def _inverse_root(covariance: torch.Tensor, ridge: float) -> torch.Tensor:
    if covariance.ndim == 1:
        return (covariance + ridge).rsqrt()
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    upper, failed = torch.linalg.cholesky_ex(covariance + ridge * identity, upper=True)
    if failed and ridge < len(covariance):
        # Rounding has left a variance below zero.
        return _inverse_root(covariance, 10 * ridge)
    if upper.is_cpu and upper.dtype == torch.float32:
        # LAPACK inverts a triangle in a quarter of the time that solving takes.
        return torch.from_numpy(strtri(upper.numpy(), overwrite_c=True)[0])
    inverse: torch.Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse
