"""How small a leak an audit can certify with so many records.

A leak is given as a distance: how many standard deviations the members' scores lie above the
non-members', were both normal.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from scipy.stats import norm

from cia_cli.base.arrays import Floats
from cia_cli.stats.intervals import TAIL, share
from cia_cli.stats.thresholds import Threshold

_AUDITS = 200
# More records than this would narrow the intervals by less than any limit cares about.
_MOST_RECORDS = 50_000
_FARTHEST = 4.0


def distance_of_auc(auc: float) -> float:
    return math.sqrt(2) * _quantile(auc)


def distance_of_tpr(tpr: float, rate: float) -> float:
    return _quantile(tpr) - _quantile(rate)


@cache
def tpr_upper_end(
    members: int, calibration: int, rate: float, distance: float, odds: float
) -> float:
    """The upper end of the TPR's interval that an attack stays under with those `odds`."""
    ends = []
    for threshold, scores in _audits(min(members, _MOST_RECORDS), calibration, rate):
        figure = threshold.measure(scores + distance, share)
        assert figure is not None
        ends.append(figure.high)
    return float(np.quantile(ends, odds))


def auc_upper_end(members: int, others: int, distance: float, odds: float) -> float:
    error = math.sqrt((members + others + 1) / (12 * members * others))
    return float(norm.cdf(distance / math.sqrt(2)) + (norm.isf(TAIL) + norm.ppf(odds)) * error)


def farthest_within(limit: float, upper_end: Callable[[float], float]) -> float:
    """The largest distance at which `upper_end` is within the `limit`. 0 if there is none."""
    near, far = 0.0, _FARTHEST
    while far - near > 0.01:
        middle = (near + far) / 2
        near, far = (middle, far) if upper_end(middle) <= limit else (near, middle)
    return near


@lru_cache(maxsize=1)
def _audits(members: int, calibration: int, rate: float) -> list[tuple[Threshold, Floats]]:
    rng, size = np.random.default_rng(0), min(calibration, _MOST_RECORDS)
    return [
        (Threshold.calibrated(rng.normal(size=size), rate), rng.normal(size=members))
        for _ in range(_AUDITS)
    ]


def _quantile(probability: float) -> float:
    return float(np.clip(norm.ppf(probability), -_FARTHEST, _FARTHEST))
