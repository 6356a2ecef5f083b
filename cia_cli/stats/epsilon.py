"""Lower bounds on the epsilon of differential privacy."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy import optimize, special, stats

from cia_cli.base.arrays import Flags, Floats
from cia_cli.stats.intervals import proportion

_LARGEST = 100.0
_THRESHOLDS = 400


def from_guesses(canaries: int, guesses: int, right: int, delta: float, level: float) -> float:
    """The largest epsilon that these guesses reject (Steinke et al., arXiv 2305.08846).

    Each of the `canaries` entered training by a fair coin.
    """

    def excess(epsilon: float) -> float:
        at_least = stats.binom.sf(np.arange(right, -1, -1) - 1, guesses, special.expit(epsilon))
        nearby = (at_least[1:] - at_least[0]) / np.arange(1, right + 1)
        return float(at_least[0] + 2 * canaries * delta * nearby.max(initial=0) - level)

    return 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, _LARGEST))


def from_scores(scores: Sequence[Floats], planted: Flags, delta: float, level: float) -> float:
    """The best over some attacks' `scores` and numbers of guesses, allowing for having tried."""
    count = len(planted)
    sides = {max(count // part, 1) for part in (2, 4, 8, 20)}
    bounds = []
    for each, side in product(scores, sides):
        ranked = planted[np.argsort(each, kind="stable")]
        right = int(ranked[-side:].sum() + (~ranked[:side]).sum())
        bounds.append(from_guesses(count, 2 * side, right, delta, level / len(scores) / len(sides)))
    return max(bounds)


def separation(present: Floats, absent: Floats, level: float) -> float:
    """A lower bound on mu: how many deviations one canary moves what is observed.

    A fifth of the observations set the threshold (Nasr et al., arXiv 2302.07956).
    """
    cut = len(present) // 5
    threshold = (np.median(present[:cut]) + np.median(absent[:cut])) / 2
    errors = absent[cut:] > threshold, present[cut:] <= threshold
    highest = [proportion(int(each.sum()), len(each), level / 2).high for each in errors]
    return max(float(stats.norm.isf(highest).sum()), 0)


def composed(mu: float, rate: float, steps: int, delta: float) -> float:
    """What that many Gaussian steps on Poisson samples spend at least.

    It is the epsilon of one test, on the sum of the steps, so the true one is no lower.
    """
    drawn = np.arange(int(stats.binom.isf(delta / 1e3, steps, rate)) + 1)
    shifts, odds = mu * drawn / math.sqrt(steps), stats.binom.pmf(drawn, steps, rate)
    thresholds = np.linspace(0, shifts[-1] + stats.norm.isf(delta), _THRESHOLDS)
    power = stats.norm.sf(thresholds[:, None] - shifts) @ odds - delta
    ratios = np.log(power[power > 0]) - stats.norm.logsf(thresholds[power > 0])
    return float(ratios.max(initial=0))
