"""Intervals for records that come in groups, such as one person's, and are not independent."""

import math

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.schema.documents.base import Figure
from cia_cli.stats.intervals import TAIL, auc, proportion


def share_by_group(hits: Flags, groups: Ints, tail: float = TAIL) -> Figure | None:
    """Clopper-Pearson's interval, on as many independent records as these are worth."""
    if not len(hits):
        return None
    worth = len(hits) / design_effect(hits.astype(float), groups)
    return proportion(hits.mean() * worth, worth, tail)


def auc_by_group(scores: Floats, member: Flags, groups: Ints) -> Figure:
    """DeLong's interval, stretched by the larger design effect of the two sides."""
    figure, ranks = auc(scores[member], scores[~member]), stats.rankdata(scores)
    effect = max(
        design_effect(ranks[side] - stats.rankdata(scores[side]), groups[side])
        for side in (member, ~member)
    )
    down, up = (math.sqrt(effect) * (end - figure.value) for end in (figure.low, figure.high))
    return Figure(
        value=figure.value, low=max(figure.value + down, 0), high=min(figure.value + up, 1)
    )


def design_effect(values: Floats, groups: Ints) -> float:
    """The variance of the mean of the `values`, over that of independent ones. At least 1."""
    places, deviations = np.unique(groups, return_inverse=True)[1], values - values.mean()
    if places.max(initial=-1) + 1 == len(values):
        return 1
    if not deviations.any():
        # Nothing shows how alike a group's records are, so each group counts once.
        return len(values) / (int(places.max()) + 1)
    effect, count = (
        (np.bincount(places, deviations) ** 2).sum() / (deviations**2).sum(),
        places.max(),
    )
    # With few groups that estimate is low and unsure, as a t distribution allows for.
    unsure = (
        (stats.t.isf(TAIL, count) / stats.norm.isf(TAIL)) ** 2 * (count + 1) / count
        if count
        else len(values)
    )
    return float(np.clip(effect * unsure, 1, len(values)))
