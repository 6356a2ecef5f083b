"""Training has already shrunk a member's gradient (after Nasr et al., arXiv 1812.00910).

The features are the L2 norms of a record's loss gradient, layer by layer, on the final model.
A logistic regression learns them from known members and as many of the attacker's non-members.
The score is its log-odds, so its own decision lies at 0.

Departure: Nasr et al. feed whole gradients to a deep network. The norms and the regression
follow the chained-inference paper, which also evaluates on the known members; we do not.
"""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cia_cli.plugin import AttackContext, Floats, Records

from . import GradOptions


def score(context: AttackContext, candidates: Records, options: GradOptions) -> Floats:
    model = context.view.final_model()
    size = min(len(context.known_members), len(context.own_records))
    groups = (context.known_members[:size], context.own_records[:size], candidates)
    members, non_members, unknown = (
        context.signals.gradient_norms(model, records)
        for records in context.track(groups, "Gradient norms", len(groups))
    )
    # Newton's method reaches the optimum, so rounding in the norms cannot move the scores.
    regression = LogisticRegression(
        C=1 / options.regularisation, solver="newton-cholesky", tol=1e-10
    )
    classifier = make_pipeline(StandardScaler(), regression)
    classifier.fit(np.concatenate([members, non_members]), np.repeat([1, 0], size))
    return np.asarray(classifier.decision_function(unknown))
