"""The verdicts on pictures, singly and as a set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Floats
from cia_cli.pictures.calibration import Judge
from cia_cli.schema.documents.t2i import PictureVerdict, T2ISet
from cia_cli.stats.thresholds import calibration_needed, p_values

NO_VERDICT = T2ISet(p_value=None, verdict="uncalibrated")


@dataclass(frozen=True)
class Verdicts:
    each: list[T2ISet]
    """A picture is a set of one."""
    together: T2ISet

    @classmethod
    def of(
        cls,
        judge: Judge,
        scores: Floats,
        in_source: Sequence[bool | None],
        fpr: float,
        by_way: Sequence[Floats] = (),
    ) -> "Verdicts":
        """Of distinct pictures. Those from another source get none, and stay out of the set.

        A picture that was scored in more ways than the calibration's has had several tries, which
        Bonferroni's correction allows for.
        """
        unlike = NO_VERDICT.model_copy(update={"in_source": False})
        ways = by_way or scores[:, None]
        tries = [_tries(judge, score, own) for score, own in zip(scores, ways, strict=True)]
        each = [
            unlike if alike is False else _singly(judge, score, len(own), fpr, alike)
            for score, own, alike in zip(scores, tries, in_source, strict=True)
        ]
        rows = [row for row, alike in enumerate(in_source) if alike is not False]
        if len(rows) < 2:
            return cls(each, each[rows[0]] if rows else unlike)
        most = max(len(tries[row]) for row in rows)
        sets = np.stack([np.resize(tries[row], most) for row in rows], axis=1)
        chance = min(1, most * min(set_p_value(own, judge.reference) for own in sets))
        verdict = _verdict(chance <= fpr)
        return cls(each, T2ISet(p_value=chance, verdict=verdict, in_source=in_source[rows[0]]))


def _tries(judge: Judge, score: float, ways: Floats) -> Floats:
    """Each is the best of as many ways as the calibration's pictures had."""
    if len(ways) <= judge.ways:
        return np.array([score])
    return np.maximum.reduceat(ways, np.arange(0, len(ways), judge.ways))


def _singly(judge: Judge, score: float, tries: int, fpr: float, alike: bool | None) -> T2ISet:
    chance = min(1, tries * float(p_values(np.array([score]), judge.reference)[0]))
    if judge.decision is None and len(judge.reference) < calibration_needed(fpr / tries):
        return T2ISet(p_value=chance, verdict="uncalibrated", in_source=alike)
    flagged = judge.threshold(fpr / tries).flag(np.array(score))
    return T2ISet(p_value=chance, verdict=_verdict(bool(flagged)), in_source=alike)


def set_p_value(scores: Floats, reference: Floats) -> float:
    """A one-sided rank test. For one picture it is that picture's own p-value."""
    if len(scores) == 1:
        return float(p_values(scores, reference)[0])
    chance = stats.mannwhitneyu(scores, reference, alternative="greater").pvalue
    return float(np.nan_to_num(chance, nan=1))


def _verdict(flagged: bool) -> PictureVerdict:
    return "member" if flagged else "no evidence"
