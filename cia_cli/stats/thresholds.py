"""Thresholds set on calibration non-members, and figures that allow for their randomness."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Flags, Floats, Ints
from cia_cli.base.errors import InputError
from cia_cli.schema.documents.base import Figure
from cia_cli.stats.intervals import TAIL, design_effect, widened

# 0.29 * 100 is 28.999999999999996, and must count as 29.
_ROUNDING = 1e-9


def require_rate(fpr: float, calibration_size: int | None = None) -> None:
    """Refuses a false-positive rate that is no rate, or that so few records cannot set."""
    if not 0 < fpr < 1:
        raise InputError(
            f"--fpr {fpr:g} is not between 0 and 1.", "Give a share, such as 0.01 for 1%."
        )
    if calibration_size is not None and _rank(fpr, calibration_size) < 1:
        smallest = math.ceil(1e6 / (calibration_size + 1)) / 1e6
        raise InputError(
            f"--fpr {fpr:g} needs at least {calibration_needed(fpr):,.0f} calibration non-members, "
            f"and there are {calibration_size:,}.",
            f"Use --fpr {smallest:g} or more, or calibrate on more non-members.",
        )


def calibration_needed(fpr: float) -> float:
    """The fewest calibration non-members that can set that rate."""
    return float(np.ceil(1 / fpr - _ROUNDING) - 1)


def calibration_to_settle(fpr: float) -> int:
    """With fewer, the threshold's interval reaches past the highest of their scores."""
    return math.ceil(math.log(TAIL) / math.log(1 - fpr))


def p_values(scores: Floats, calibration: Floats) -> Floats:
    """(1 + the calibration non-members that score at least as high) / (their number + 1)."""
    below = np.searchsorted(np.sort(calibration), scores, side="left")
    return np.asarray((1 + len(calibration) - below) / (len(calibration) + 1))


@dataclass(frozen=True)
class Threshold:
    """Flags the scores above `value`."""

    value: float
    fpr_target: float | None = None
    alternatives: tuple[float, ...] = ()
    """The ends of the 95% interval for the threshold that would give `fpr_target` exactly."""

    @classmethod
    def calibrated(cls, calibration: Floats, fpr: float, groups: Ints | None = None) -> "Threshold":
        """The threshold that flags exactly the scores whose p-value is at most `fpr`.

        Records in the same one of the `groups` count for less, which widens the `alternatives`.
        """
        size, effect = len(calibration), 1.0
        require_rate(fpr, size)
        by_rank = np.concatenate([[np.inf], np.sort(calibration)[::-1], [-np.inf]])
        if groups is not None:
            # Too few records pass the threshold to show how they cluster, so the top tenth does.
            effect = design_effect((calibration >= by_rank[size // 10 + 1]).astype(float), groups)
        counts = stats.binom.interval(1 - 2 * TAIL, round(size / effect), fpr)
        fewest, most = (min(round(count * effect), size) for count in counts)
        value = by_rank[min(_rank(fpr, size), size)]
        return cls(float(value), fpr, (float(by_rank[fewest]), float(by_rank[most + 1])))

    def flag(self, scores: Floats) -> Flags:
        return scores > self.value

    def measure(self, scores: Floats, figure: Callable[[Flags], Figure | None]) -> Figure | None:
        """A figure of the flagged records, widened by how far another calibration could move it."""
        measured = figure(self.flag(scores))
        if measured is None or not self.alternatives:
            return measured
        others = (figure(scores > threshold) for threshold in self.alternatives)
        return widened(measured, (other.value for other in others if other is not None))


def _rank(fpr: float, calibration_size: int) -> int:
    return math.floor(fpr * (calibration_size + 1) + _ROUNDING)
