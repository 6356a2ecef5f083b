"""Pairs guesses with records, one to one, and measures how near they come."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from cia_cli.base.arrays import Floats, Ints
from cia_cli.base.streamed import blocks
from cia_cli.core.records import Records

# In standard deviations, as in TabLeak (Vero et al., arXiv 2210.01785).
_TOLERANCE = 0.319
_MOST_DECIBELS = 60
COLUMNS_RIGHT = 0.9
"""The share from which a row counts as recovered."""


@dataclass(frozen=True)
class Likeness:
    like: Records
    """Records of the kind, which give the range of a pixel and the spread of a column."""
    categories: tuple[slice, ...]

    @property
    def measure(self) -> Literal["psnr", "columns"]:
        return "psnr" if self.like.stored.ndim > 2 else "columns"

    @cached_property
    def range(self) -> tuple[float, float]:
        if self.like.stored.dtype == torch.uint8:
            return -1, 1
        ends = [float(end) for block in blocks(self.like.stored) for end in block.aminmax()]
        return min(ends), max(ends)

    def paired(self, records: Records, guesses: torch.Tensor) -> tuple[Floats, Ints]:
        """Each record's likeness to its guess, and that guess's place. With none left: 0 and -1."""
        values, places = np.zeros(len(records)), np.full(len(records), -1)
        true, guesses = records.inputs.flatten(1).double(), guesses.flatten(1).double()
        if len(guesses):
            every = (self._decibels if self.measure == "psnr" else self._columns)(true, guesses)
            rows, chosen = linear_sum_assignment(every.numpy(), maximize=True)
            values[rows], places[rows] = every.numpy()[rows, chosen], chosen
        return values, places

    def _decibels(self, true: torch.Tensor, guesses: torch.Tensor) -> torch.Tensor:
        low, high = self.range
        errors = torch.cdist(true, guesses.clamp(low, high)).square() / true.shape[1]
        return (10 * torch.log10((high - low) ** 2 / errors)).clamp(0, _MOST_DECIBELS)

    def _columns(self, true: torch.Tensor, guesses: torch.Tensor) -> torch.Tensor:
        spread = self.like.inputs.flatten(1).std(dim=0)
        numbers = spread > 0
        right = torch.zeros(len(true), len(guesses), dtype=torch.float64)
        for part in self.categories:
            numbers[part] = False
            right += _category(true[:, part])[:, None] == _category(guesses[:, part])
        for place in numbers.nonzero().flatten().tolist():
            right += (true[:, place, None] - guesses[:, place]).abs() <= _TOLERANCE * spread[place]
        return right / max(int(numbers.sum()) + len(self.categories), 1)


def _category(entries: torch.Tensor) -> torch.Tensor:
    """A gap has none."""
    return torch.where(entries.sum(dim=1) > 0.5, entries.argmax(dim=1), -1)
