"""The test behind the verdict `leak`: could members score this high by chance alone?

Membership is permuted by group and within strata. So the rows of one person count once, and a site
or a label whose records are merely easy shows nothing.
"""

from functools import reduce

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Flags, Floats, Ints

# A leak may lie in a few records, which the mean rank would miss. So these top shares are tested.
_TOP_SHARES = (0.03, 0.003)


def chance_of(scores: Floats, member: Flags, groups: Ints, strata: Ints) -> float:
    """The p-value of "no better than guessing". Each argument has an entry for each record.

    The order of the records must have nothing to do with their scores.
    """
    if member.all() or not member.any():
        return 1
    first, ranks = _by_group(scores, member, groups)
    member, strata = member[first], np.unique(strata[first], return_inverse=True)[1]
    # One record stands for its group here, or the larger groups would reach the top more often.
    scores = scores[first]
    tops = (scores >= np.quantile(scores, 1 - share, method="higher") for share in _TOP_SHARES)
    chances = [_of_ranks(ranks, member, strata), *(_of_top(t, member, strata) for t in tops)]
    return min(min(chances) * len(chances), 1)


def chance_of_gap(scores: Floats, flagged: Flags, groups: Ints) -> float:
    """By the mean rank alone: near 0 if the `flagged` score higher, and near 1 if lower."""
    first, ranks = _by_group(scores, flagged, groups)
    return _of_ranks(ranks, flagged[first], np.zeros(len(first), dtype=int))


def _by_group(scores: Floats, member: Flags, groups: Ints) -> tuple[Ints, Floats]:
    """Each group's first record, and its mean rank. A group on both sides counts on each."""
    _, first, unit = np.unique(2 * groups + member, return_index=True, return_inverse=True)
    return first, np.bincount(unit, stats.rankdata(scores)) / np.bincount(unit)


def _of_ranks(ranks: Floats, member: Flags, strata: Ints) -> float:
    """By the normal approximation, with the exact variance of the permutations."""
    size, members = np.bincount(strata), np.bincount(strata, member)
    centred = ranks - (np.bincount(strata, ranks) / size)[strata]
    mixing = members * (size - members) / (size * np.maximum(size - 1, 1))
    variance = mixing @ np.bincount(strata, centred**2)
    return float(stats.norm.sf(centred[member].sum() / variance**0.5)) if variance > 1e-9 else 0.5


def _of_top(top: Flags, member: Flags, strata: Ints) -> float:
    """Exactly: the number of members at the top is hypergeometric in each stratum."""
    counts = (np.bincount(strata, each).astype(int) for each in (np.ones(len(top)), member, top))
    laws = [
        np.exp(stats.hypergeom.logpmf(np.arange(flagged + 1), size, members, flagged))
        for size, members, flagged in zip(*counts, strict=True)
        if flagged
    ]
    return float(reduce(np.convolve, laws)[(top & member).sum() :].sum())
