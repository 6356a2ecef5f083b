"""95% intervals for a model's metrics, without resampling. The rows of a group count once.

Each goes by the records' influences: how far each one moves the metric, to the first order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.schema.documents.base import Figure
from cia_cli.stats.intervals import TAIL, auc_by_group, proportion

_AUC_STEPS = 2001


@dataclass(frozen=True)
class Parts:
    """The figures of which a metric is the mean, such as one for each class."""

    figures: Sequence[Figure]
    influences: Floats
    """Groups x figures."""

    def as_f1(self) -> "Parts":
        """From overlaps over unions. F1, which is also Dice's coefficient, rises with those."""
        ends = ({end: 2 * each / (1 + each) for end, each in figure} for figure in self.figures)
        slopes = np.array([2 / (1 + figure.value) ** 2 for figure in self.figures])
        return Parts([Figure(**each) for each in ends], self.influences * slopes)

    def mean(self, value: float | None = None) -> Figure | None:
        """Their intervals add in squares, and are stretched as far as they move together.

        `value` is the mean as a library gives it.
        """
        if not (count := len(self.figures)):
            return None
        values, lows, highs = np.array([(f.value, f.low, f.high) for f in self.figures]).T
        value, apart = float(values.mean()) if value is None else value, _squares(self.influences)
        together = max(_squares(self.influences.sum(axis=1)) / apart, 1) if apart else count
        down, up = (
            min(math.sqrt(together * _squares(reach)), reach.sum()) / count
            for reach in (values - lows, highs - values)
        )
        return Figure(value=value, low=max(value - down, 0), high=min(value + up, 1))


def ratios(hits: Floats | Flags, trials: Floats | Flags, groups: Ints) -> Parts:
    """For each column that has trials, the share of hits among them. Rows are records.

    The interval is Clopper-Pearson's, on as many independent trials as these are worth (Korn and
    Graubard, 1998). So a class that has few records and no error is still known to be unsure.
    """
    tried = trials.sum(axis=0) > 0
    won, played = (_by_group(each[:, tried], groups) for each in (hits, trials))
    totals, counts = played.sum(axis=0), (played > 0).sum(axis=0)
    shares = won.sum(axis=0) / totals
    influences = (won - shares * played) / totals
    variances = (influences**2).sum(axis=0) * _unsure(counts)
    with np.errstate(divide="ignore", invalid="ignore"):
        worth = np.nan_to_num(shares * (1 - shares) / variances).clip(counts, totals)
    # Where every group has the same share, nothing shows how alike its trials are.
    worth = np.where(np.isclose(influences, 0, atol=1e-15).all(axis=0), counts, worth)
    return Parts([proportion(p * n, n) for p, n in zip(shares, worth, strict=True)], influences)


def aucs(scores: Floats, true: Flags, groups: Ints) -> Parts:
    """For each column, the AUC of the `true` records against the rest. Each must have both."""
    figures, influences = [], np.empty(scores.shape)
    for place, (own, yes) in enumerate(zip(scores.T, true.T, strict=True)):
        sizes = (len(np.unique(groups[side])) for side in (yes, ~yes))
        figures.append(_no_surer_than(auc_by_group(own, yes, groups), *sizes))
        ranks, pairs = stats.rankdata(own), yes.sum() * (~yes).sum()
        for side, sign in ((yes, 1), (~yes, -1)):
            beaten = ranks[side] - stats.rankdata(own[side])
            influences[side, place] = sign * (beaten - beaten.mean()) / pairs
    return Parts(figures, _by_group(influences, groups))


def error(value: float, influences: Floats, groups: Ints) -> Figure | None:
    """Of a mean of errors, which are never below 0, and of which a few may be most of the sum.

    It is a gamma interval, whose upper end allows for one more error like the largest that was
    seen (Fay and Feuer, 1997). None if there is only one group.
    """
    summed = _by_group(influences[:, None], groups)[:, 0]
    if len(summed) < 2 or not np.isfinite([value, _squares(summed)]).all():
        return None
    variance, largest = _squares(summed) * float(_unsure(len(summed))), float(summed.max())
    if value <= 0 or variance <= (1e-9 * value) ** 2:
        return Figure(value=value, low=value, high=value)
    low = _gamma_quantile(value, variance, TAIL)
    high = _gamma_quantile(value + largest, variance + largest**2, 1 - TAIL)
    return Figure(value=value, low=min(low, value), high=max(high, value))


def mean_error(errors: Floats, groups: Ints, counts: Floats | None = None) -> Figure | None:
    """`counts` weigh the records, as their tokens do."""
    weights = np.ones(len(errors)) if counts is None else counts
    value = float(np.average(errors, weights=weights))
    return error(value, (errors - value) * weights / weights.sum(), groups)


def _no_surer_than(auc: Figure, some: int, others: int) -> Figure:
    """A rare class's few records may all score well by luck, which DeLong's interval trusts.

    So it is widened to the score interval of Newcombe (2006), which goes by the counts alone.
    """
    true, middle = np.linspace(0, 1, _AUC_STEPS), (some + others) / 2
    shared = (middle - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    variances = true * (1 - true) * (1 + shared) / (some * others)
    likely = true[(true - auc.value) ** 2 <= special.ndtri(TAIL) ** 2 * variances]
    low, high = likely.min(initial=auc.low), likely.max(initial=auc.high)
    return Figure(value=auc.value, low=low, high=high)


def _gamma_quantile(mean: float, variance: float, level: float) -> float:
    return float(special.gammaincinv(mean**2 / variance, level) * variance / mean)


def _by_group(values: Floats | Flags, groups: Ints) -> Floats:
    names, places = np.unique(groups, return_inverse=True)
    np.add.at(summed := np.zeros((len(names), values.shape[1])), places, values.astype(float))
    return summed


def _squares(values: Floats) -> float:
    return float((values**2).sum())


def _unsure(groups: Ints | int) -> Floats:
    """A variance from few groups is low and unsure, as a t distribution allows for."""
    free = np.maximum(groups, 2) - 1
    return np.asarray((special.stdtrit(free, TAIL) / special.ndtri(TAIL)) ** 2 * (free + 1) / free)
