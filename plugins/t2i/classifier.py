"""The logistic regression that `caption` and `combined` fit on labelled evidence."""

from collections.abc import Callable, Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from cia_cli.plugin import Options
from cia_cli.t2i import Evidence


def fit(
    members: Sequence[Evidence], non_members: Sequence[Evidence], options: Options
) -> Callable[[Evidence], float]:
    """The fitted function gives the log-odds of membership."""
    names = sorted(members[0].features)
    widths = [len(members[0].features[name]) for name in names]
    # Each named feature weighs the same, or an embedding would drown a distance.
    weights = np.repeat(1 / np.sqrt(widths), widths)

    def table(evidence: Sequence[Evidence]) -> np.ndarray:
        return np.array([np.concatenate([e.features[name] for name in names]) for e in evidence])

    known = table([*members, *non_members])
    scaler = StandardScaler().fit(known)
    model = LogisticRegression(class_weight="balanced", max_iter=1000)
    model.fit(weights * scaler.transform(known), [1] * len(members) + [0] * len(non_members))
    return lambda one: float(model.decision_function(weights * scaler.transform(table([one])))[0])
