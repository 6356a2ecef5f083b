"""The verdicts on pictures, singly and as a set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from cia_cli.base.arrays import Floats
from cia_cli.evaluation.pictures.calibration import Judge
from cia_cli.schema.documents.t2i import PictureVerdict, T2ISet
from cia_cli.stats.thresholds import p_values

NO_VERDICT = T2ISet(p_value=None, verdict="uncalibrated")


@dataclass(frozen=True)
class Verdicts:
    each: list[T2ISet]
    """A picture is a set of one."""
    together: T2ISet

    @classmethod
    def of(
        cls, judge: Judge, scores: Floats, in_source: Sequence[bool | None], fpr: float
    ) -> "Verdicts":
        """Of distinct pictures. Those from another source get none, and stay out of the set."""
        unlike = NO_VERDICT.model_copy(update={"in_source": False})
        chances, flags = p_values(scores, judge.reference), judge.threshold(fpr).flag(scores)
        each = [
            unlike if alike is False else T2ISet(p_value=p, verdict=_verdict(flag), in_source=alike)
            for p, flag, alike in zip(chances, flags, in_source, strict=True)
        ]
        rows = [row for row, alike in enumerate(in_source) if alike is not False]
        if len(rows) < 2:
            return cls(each, each[rows[0]] if rows else unlike)
        chance = set_p_value(scores[rows], judge.reference)
        whole = T2ISet(
            p_value=chance, verdict=_verdict(chance <= fpr), in_source=in_source[rows[0]]
        )
        return cls(each, whole)


def set_p_value(scores: Floats, reference: Floats) -> float:
    """A one-sided rank test. For one picture it is that picture's own p-value."""
    if len(scores) == 1:
        return float(p_values(scores, reference)[0])
    chance = stats.mannwhitneyu(scores, reference, alternative="greater").pvalue
    return float(np.nan_to_num(chance, nan=1))


def _verdict(flagged: bool) -> PictureVerdict:
    return "member" if flagged else "no evidence"
