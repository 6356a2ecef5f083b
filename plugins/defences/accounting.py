"""What Gaussian steps on Poisson samples spend, by Opacus's PRV accountant.

The method is that of Gopi et al., arXiv 2106.02848. `PRVAccountant` gives one epsilon, on a grid
that grows without limit. So its parts are put together here, on a grid that is bounded, and also
give the whole curve. Where no such grid will do, the looser Renyi accountant answers.
"""

import math
import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from opacus.accountants import RDPAccountant
from opacus.accountants.analysis import prv, rdp
from opacus.accountants.utils import get_noise_multiplier
from scipy import fft, optimize, special

from cia_cli.plugin import Curve, Floats, InputError

# Whole orders are a hundred times quicker than others, which only a large epsilon needs.
_ORDERS = [2, 3, 4, 5, 6, 8, 11, 16, 23, 32, 45, 64, 128, 256]
_LOW_ORDERS, _HIGH_ORDERS = [1.1, 1.25, 1.5], [512, 1024]
_LEAST_POINTS, _MOST_POINTS = 2**15, 2**20
# The exponential of a loss must be a float, and delta must stand clear of the FFT's rounding.
_LARGEST_LOSS, _LEAST_DELTA = 700, 1e-10
# No pair outside this range can lower a cap on the TPR, at an FPR of 1% or more.
_EPSILONS = np.arange(-500, 471) / 100
_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e6
_LEAST_SHARE_SPENT, _MOST_TRIES = 0.985, 12


@dataclass(frozen=True)
class Spent:
    """Upper bounds, for adding or removing one record."""

    epsilon: float
    curve: Curve | None


@lru_cache(maxsize=1024)
def spent(noise: float, rate: float, steps: int, delta: float) -> Spent:
    if rate == 1 and steps > 1:
        # Without sampling, the steps add up to exactly one with less noise.
        return spent(noise / math.sqrt(steps), 1, 1, delta)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        slack = delta / 1000
        loose, reach = _by_renyi(noise, rate, steps, delta, slack)
        if reach > _LARGEST_LOSS or delta < _LEAST_DELTA:
            return Spent(loose, None)
        # The error in epsilon is this over the number of points.
        span = 2 * reach * math.sqrt(steps * math.log(12 / slack) / 2)
        # Opacus's own error is 0.01, which is too much of a small epsilon and slow for a large.
        error = max(min(0.01, loose / 100), loose / 500, span / _MOST_POINTS)
        # The curve's error adds up over a person's rows, so it is less where that costs nothing.
        points = max(span / error, _LEAST_POINTS)
        try:
            losses = _composed(noise, rate, steps, reach, points)
            tight = float(losses.compute_epsilon(delta, slack, error)[2])
        except (RuntimeError, ValueError):
            return Spent(loose, None)
        epsilon = max(tight, 0) if tight < loose else loose
        return Spent(epsilon, Curve(_EPSILONS, _deltas(losses, _EPSILONS - span / points) + slack))


@lru_cache(maxsize=4096)
def noise_for(epsilon: float, rate: float, steps: int, delta: float) -> float:
    """A multiplier that spends at most `epsilon`, and as a rule within 1.5% of it."""
    wanted = separation(epsilon * (1 + _LEAST_SHARE_SPENT) / 2, delta)
    noise, too_little, enough = _guess(wanted, rate, steps), 0.0, math.inf
    before: tuple[float, float] | None = None
    for _ in range(_MOST_TRIES):
        # With four digits, another machine's rounding gives the same multiplier.
        noise = float(f"{min(max(noise, _LEAST_NOISE), _MOST_NOISE):.4g}")
        found = spent(noise, rate, steps, delta).epsilon
        too_little, enough = (noise, enough) if found > epsilon else (too_little, noise)
        if _LEAST_SHARE_SPENT * epsilon <= found <= epsilon:
            break
        # A secant, through what the guess would have been for each epsilon that was found.
        now = math.log(noise), math.log(_guess(separation(found, delta), rate, steps))
        slope = (now[0] - before[0]) / (now[1] - before[1]) if before and now[1] != before[1] else 1
        step = slope * (math.log(_guess(wanted, rate, steps)) - now[1])
        noise, before = noise * math.exp(min(max(step, -2), 2)), now
        if not too_little < noise < enough:
            noise = 2 * too_little if math.isinf(enough) else (too_little + enough) / 2
    if math.isinf(enough):
        raise InputError(
            f"No noise brings DP-SGD down to epsilon {epsilon:g} at delta {delta:g}.",
            "Raise defence.dp-sgd.epsilon or defence.dp-sgd.delta.",
        )
    return enough


@lru_cache(maxsize=4096)
def noise_by_renyi(epsilon: float, rate: float, steps: int, delta: float) -> float:
    """Exactly the multiplier that version 1 chose, with which its stored runs go on."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        noise: float = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=rate,
            steps=steps,
            epsilon_tolerance=epsilon / 100,
            alphas=[*RDPAccountant.DEFAULT_ALPHAS, 96, 128, 256, 512, 1024],
        )
    return noise


def separation(epsilon: float, delta: float) -> float:
    """By how many deviations a record may move one Gaussian (Balle and Wang, arXiv 1805.06530)."""

    def excess(mu: float) -> float:
        without = math.exp(min(epsilon + special.log_ndtr(-epsilon / mu - mu / 2), 0))
        return float(special.ndtr(mu / 2 - epsilon / mu) - without - delta)

    return float(optimize.brentq(excess, delta / 10, 20 + 2 * math.sqrt(epsilon)))


def _guess(mu: float, rate: float, steps: int) -> float:
    """Exact without sampling, and otherwise the limit of many steps (Bu et al., 1911.11607)."""
    unsampled = math.sqrt(steps) / mu
    return unsampled if rate == 1 else math.log1p((rate * unsampled) ** -2) ** -0.5


def _by_renyi(
    noise: float, rate: float, steps: int, delta: float, slack: float
) -> tuple[float, float]:
    """Renyi's epsilon, and how far the grid must reach, by the rule that Opacus follows."""

    def by(orders: list[float]) -> list[tuple[float, float]]:
        one = rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders)
        asked = (steps, delta), (steps, slack / 4), (1, slack / 8 / steps)
        return [rdp.get_privacy_spent(orders=orders, rdp=n * one, delta=d) for n, d in asked]

    found = by([*_ORDERS])
    if (order := found[0][1]) in (_ORDERS[0], _ORDERS[-1]):
        found = by([*_LOW_ORDERS, *_ORDERS] if order == _ORDERS[0] else [*_ORDERS, *_HIGH_ORDERS])
    epsilon, *tails = (float(each) for each, _ in found)
    return max(epsilon, 0), max(*tails, 0) + 3


def _composed(
    noise: float, rate: float, steps: int, reach: float, points: float
) -> prv.DiscretePRV:
    """The distribution of the privacy loss, on a grid of a size that suits the FFT."""
    half = fft.next_fast_len(math.ceil(points / 2) + 1, real=True)
    mesh = reach / (half - 1)
    domain = prv.Domain(-reach, reach + mesh, 2 * half)
    step = prv.PoissonSubsampledGaussianPRV(rate, noise)
    truncated = prv.TruncatedPrivacyRandomVariable(step, domain.t_min, domain.t_max)
    return prv.compose_heterogeneous([prv.discretize(truncated, domain)], [steps])


def _deltas(losses: prv.DiscretePRV, epsilons: Floats) -> Floats:
    """As `compute_delta_estimate`, for many epsilons at once."""
    above = losses.domain.ts >= epsilons[0]
    values, odds = losses.domain.ts[above], losses.pmf[above]
    first = np.searchsorted(values, epsilons)
    tail, weighted = (
        np.append(each[::-1].cumsum()[::-1], 0)[first] for each in (odds, odds * np.exp(-values))
    )
    deltas: Floats = np.maximum(tail - np.exp(epsilons) * weighted, 0)
    return deltas
