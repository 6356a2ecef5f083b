"""How strong a membership attack is, in the forms that an audit needs."""

import numpy as np
from scipy import stats
from sklearn.metrics import roc_curve

from cia_cli.base.arrays import Flags, Floats
from cia_cli.stats.intervals import proportion
from cia_cli.stats.thresholds import p_values

_ROC_POINTS = 50
_THRESHOLDS_TRIED = 60
_PERMUTATIONS = 4000


def strength(members: Floats, non_members: Floats) -> float | None:
    """The members' mean surprise. Unlike the AUC, it rewards success at low error rates."""
    if not (len(members) and len(non_members)):
        return None
    return float(-np.log(p_values(members, non_members)).mean())


def chance_of_top_ranks(scores: Floats, others: Floats) -> float:
    """A permutation test of the same. It allows for the scores all facing the same `others`."""
    surprise = -np.log(stats.rankdata(-np.concatenate([scores, others]), method="max"))
    rng = np.random.default_rng(0)
    drawn = [rng.choice(surprise, len(scores), replace=False).sum() for _ in range(_PERMUTATIONS)]
    return float(p_values(np.array([surprise[: len(scores)].sum() - 1e-9]), np.array(drawn))[0])


def roc(scores: Floats, member: Flags) -> list[tuple[float, float]]:
    """Points that are evenly spaced on a logarithmic axis."""
    fpr, tpr, _ = roc_curve(member, scores, drop_intermediate=False)
    wanted = np.geomspace(1 / (~member).sum(), 1, _ROC_POINTS) * (1 + 1e-9)
    places = np.unique(np.searchsorted(fpr, wanted, side="right") - 1)
    return [(float(fpr[place]), float(tpr[place])) for place in places]


def telling_threshold(members: Floats, non_members: Floats, delta: float) -> float:
    """The threshold at which these records show the largest epsilon."""
    ranks = np.unique(np.geomspace(1, len(non_members), _THRESHOLDS_TRIED).round().astype(int))
    thresholds = np.sort(non_members)[-ranks]
    if not len(members):
        return float(thresholds[0])
    return float(max(thresholds, key=lambda at: _ratio(members > at, non_members > at, delta)))


def empirical_epsilon(members_flagged: Flags, non_members_flagged: Flags, delta: float) -> float:
    """log((TPR_low - delta) / FPR_high). The threshold must come from other records."""
    return float(np.log(max(_ratio(members_flagged, non_members_flagged, delta), 1)))


def _ratio(members_flagged: Flags, non_members_flagged: Flags, delta: float) -> float:
    tpr, fpr = (proportion(int(f.sum()), len(f)) for f in (members_flagged, non_members_flagged))
    return (tpr.low - delta) / fpr.high
