"""Draws batches with and without a property from one client's records."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cia_cli.base.arrays import Flags, Floats, Ints


@dataclass(frozen=True, eq=False)
class Pool:
    """One client's records, from which batches with and without the property are drawn."""

    has_property: Flags
    labels: Ints
    fraction: float
    match_labels: bool

    def draw(self, size: int, present: bool, rng: np.random.Generator) -> Ints:
        count = max(round(self.fraction * size), 1) if present else 0
        having, lacking = np.flatnonzero(self.has_property), np.flatnonzero(~self.has_property)
        odds = self._odds_of_like_labels if self.match_labels else None
        return np.concatenate(
            [sample(having, count, rng), sample(lacking, size - count, rng, odds)]
        )

    @cached_property
    def _odds_of_like_labels(self) -> Floats | None:
        """Gives the records without the property the mix of classes of those with it."""
        having, lacking = self.labels[self.has_property], self.labels[~self.has_property]
        wanted = np.bincount(having, minlength=self.labels.max() + 1)
        odds = wanted[lacking] / np.bincount(lacking)[lacking]
        return odds / odds.sum() if odds.any() else None


def sample(rows: Ints, size: int, rng: np.random.Generator, odds: Floats | None = None) -> Ints:
    """Without repeats, if there are enough rows."""
    enough = (len(rows) if odds is None else np.count_nonzero(odds)) >= size
    return rng.choice(rows, size, replace=not enough, p=odds) if size else rows[:0]
