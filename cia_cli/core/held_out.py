"""A model's outputs on records that did not train it, from which its metrics follow."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.schema.documents.base import Figure

Figures = dict[str, Figure | None]
_RESAMPLES = 400


@dataclass(frozen=True)
class HeldOut:
    outputs: Tensor
    labels: Tensor
    groups: Ints
    """Rows that share a number, such as one person's, count once in an interval."""
    spread: Floats | float = 1
    """What each number among the labels was divided by, if they were standardised."""

    def __getitem__(self, rows: Ints | Flags) -> "HeldOut":
        chosen = torch.from_numpy(rows)
        outputs, labels = self.outputs[chosen], self.labels[chosen]
        return replace(self, outputs=outputs, labels=labels, groups=self.groups[rows])

    def resampled(self, metric: Callable[[Tensor, Tensor], float]) -> Figure | None:
        """For a metric of which only the code is known: a bootstrap of whole groups."""
        names, places = np.unique(self.groups, return_inverse=True)
        value, rng = float(metric(self.outputs, self.labels)), np.random.default_rng(0)
        if len(names) < 2 or not np.isfinite(value):
            return None
        values, rows = [], np.arange(len(places))
        for _ in range(_RESAMPLES):
            drawn = np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))
            some = self[rows.repeat(drawn[places])]
            values.append(float(metric(some.outputs, some.labels)))
        # A draw on which it is undefined could lie at either end.
        low = np.quantile(np.nan_to_num(values, nan=-np.inf), 0.025, method="lower")
        high = np.quantile(np.nan_to_num(values, nan=np.inf), 0.975, method="higher")
        if max(-low, high) >= np.finfo(float).max:
            return None
        return Figure(value=value, low=min(low, value), high=max(high, value))
