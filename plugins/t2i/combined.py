"""All the other attacks' scores as the features of one classifier.

The idea is CDI's (Dubinski et al., arXiv 2411.12858): each score is weak in its own way.
"""

from collections.abc import Callable, Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from cia_cli.plugin import Options
from cia_cli.t2i import Context, Evidence, Query


def attack(context: Context, queries: Sequence[Query], options: Options) -> list[Evidence]:
    return [
        Evidence(0, {name: [found.score] for name, found in query.evidence.items()})
        for query in queries
    ]


def fit(
    members: Sequence[Evidence], non_members: Sequence[Evidence], options: Options
) -> Callable[[Evidence], float]:
    """A logistic regression, which `caption` uses too. It gives the log-odds of membership."""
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
