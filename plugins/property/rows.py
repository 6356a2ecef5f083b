"""Reads the words of the others' batches off the embedding: a row moves only if its word is used.

Weight decay and noise move every row. Decay is along the row itself, and is taken out. Under noise,
a row counts if it moved further than noise would take it.
"""

import numpy as np
from scipy.stats import chi2

from cia_cli.plugin import Ints, Observation

_DECAY_ROUNDINGS = 4
# Most words are in no batch, so the shortest quarter of the moves is noise alone.
_QUIET_SHARE = 0.25
_FALSE_ALARMS = 1e-3


def used_rows(observation: Observation, name: str) -> tuple[Ints, float]:
    """And the standard deviation of the noise, or 0 if there is none."""
    table, change = observation.model[name], observation.change(name)
    rounding, variance = observation.rounding(name), 0.0
    moved = (change.abs() > rounding).any(dim=1)
    # A row of zeros, such as the padding's, does not decay.
    could_decay = table.any(dim=1)
    if moved[could_decay].all():
        along = (change * table).sum(dim=1) / table.square().sum(dim=1).clamp_min(1e-30)
        squares = (change - along[:, None] * table).square().sum(dim=1)
        moved = squares > (_DECAY_ROUNDINGS * rounding).square().sum(dim=1)
        if moved.all():
            width = table.shape[1] - 1
            variance = float(squares.quantile(_QUIET_SHARE)) / chi2.ppf(_QUIET_SHARE, width)
            moved = squares > variance * chi2.isf(_FALSE_ALARMS, width)
    return np.flatnonzero(moved.numpy()), float(variance**0.5)
