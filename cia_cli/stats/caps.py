"""The TPR that differential privacy lets no attack pass (Kulynych et al., arXiv 2507.06969)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from cia_cli.base.arrays import Flags, Floats, Ints

CAP_FPR = 0.01
# Beyond this, a pair allows every TPR.
_LARGEST_EPSILON = 50


@dataclass(frozen=True, eq=False)
class Curve:
    """All that a guarantee promises, as `epsilons` and `deltas` that hold in pairs.

    By each pair, no attack's TPR is above exp(epsilon) x its FPR + delta.
    """

    epsilons: Floats
    deltas: Floats

    @classmethod
    def of_pair(cls, epsilon: float, delta: float) -> "Curve":
        """The curve of a single `epsilon` and its `delta`."""
        return cls(np.array([epsilon]), np.array([delta]))

    def highest_tpr(self, fpr: float) -> float:
        """The TPR that no attack can pass at that `fpr`."""
        allowed = np.exp(np.minimum(self.epsilons, _LARGEST_EPSILON)) * fpr + self.deltas
        return float(allowed.min(initial=1))


def tpr_cap(curves: Sequence[Curve], rows: int = 1, fpr: float = CAP_FPR) -> float:
    """For a person with that many `rows`, each of which is protected by one of the `curves`.

    Rows are added one at a time, and the TPR without a row is the FPR for it. That is group
    privacy (Dong et al., arXiv 1905.02383).
    """
    tpr = fpr
    for _ in range(rows):
        if (tpr := max(curve.highest_tpr(tpr) for curve in curves)) == 1:
            break
    return tpr


def auc_cap(epsilon: float, delta: float) -> float:
    """The AUC that no attack on a single row can pass."""
    return min(float(expit(epsilon)) + delta, 1)


def largest_group(groups: NDArray[np.str_] | Ints, member: Flags) -> int:
    """The most members that are one person's rows. Rows beyond the `groups` stand alone."""
    return int(np.unique(groups[member[: len(groups)]], return_counts=True)[1].max(initial=1))
