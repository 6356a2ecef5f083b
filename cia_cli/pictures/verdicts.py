"""The verdicts on pictures, singly and as a set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Floats
from cia_cli.schema.documents.t2i import PictureVerdict, T2ISet
from cia_cli.stats.thresholds import Threshold, calibration_needed, p_values
from cia_cli.threat.pictures import Evidence

Scored = tuple[float, Floats, bool | None]
"""A picture's score, its score in each of its ways, and whether it is of the calibration's kind."""


@dataclass(frozen=True)
class Judge:
    """A method's scoring function, and the scores of pictures that it was not fitted on."""

    score: Callable[[Evidence], float]
    reference: Floats
    members: Floats
    decision: float | None
    fpr: float
    ways: int = 1
    """Most of the reference's scores are the best of at least so many."""

    def scores(self, evidence: Iterable[Evidence]) -> Floats:
        return np.array([self.score(each) for each in evidence])

    def threshold(self, tries: int = 1) -> Threshold:
        if self.decision is None:
            return Threshold.calibrated(self.reference, self.fpr / tries)
        return Threshold(float(np.nextafter(self.decision, -np.inf)))

    def verdict(self, pictures: Sequence[Scored]) -> T2ISet:
        """On one picture, or on a set of distinct ones. Those from another source stay out.

        A picture that was scored in more ways than the calibration's has had several tries, which
        Bonferroni's correction allows for.
        """
        if not (alike := [picture for picture in pictures if picture[2] is not False]):
            return T2ISet(p_value=None, verdict="uncalibrated", in_source=False)
        tries = [self._tries(score, ways) for score, ways, _ in alike]
        most, (score, _, in_source) = max(map(len, tries)), alike[0]
        if len(alike) > 1:
            sets = np.stack([np.resize(own, most) for own in tries], axis=1)
            chance = min(1, most * min(set_p_value(own, self.reference) for own in sets))
            flagged = chance <= self.fpr
        else:
            chance = min(1, most * float(p_values(np.array([score]), self.reference)[0]))
            if self.decision is None and len(self.reference) < calibration_needed(self.fpr / most):
                return T2ISet(p_value=chance, verdict="uncalibrated", in_source=in_source)
            flagged = bool(self.threshold(most).flag(np.array(score)))
        verdict: PictureVerdict = "member" if flagged else "no evidence"
        return T2ISet(p_value=chance, verdict=verdict, in_source=in_source)

    def _tries(self, score: float, ways: Floats) -> Floats:
        """Each is the best of as many ways as the calibration's pictures had."""
        if len(ways) <= self.ways:
            return np.array([score])
        return np.maximum.reduceat(ways, np.arange(0, len(ways), self.ways))


def set_p_value(scores: Floats, reference: Floats) -> float:
    """A one-sided rank test."""
    chance = stats.mannwhitneyu(scores, reference, alternative="greater").pvalue
    return float(np.nan_to_num(chance, nan=1))
