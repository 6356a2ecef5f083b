"""Attacks that learn from known members and non-members (after Nasr et al., arXiv 1812.00910)."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cia_cli.plugin import AttackContext, Floats, Ints, Options, Records

from . import GradOptions

_MOST_ON_A_SIDE, _HIGHEST, _TREES, _LEAF = 10_000, 3, 100, 10
# Each costs a forward pass, and more of them add nothing to a few members.
_OTHERS_EACH, _FEWEST_OTHERS = 5, 500


def grad(context: AttackContext, candidates: Records, options: GradOptions) -> Floats:
    """Training has already shrunk a member's gradient.

    The features are the L2 norms of a record's loss gradient, layer by layer, on the final model.
    A logistic regression learns them from known members and as many of the attacker's non-members.
    The score is its log-odds, so its own decision lies at 0.

    Departure: Nasr et al. feed whole gradients to a deep network. The norms and the regression
    follow the chained-inference paper, which also evaluates on the known members; we do not.
    """
    model = context.view.final_model()
    size = min(len(context.known_members), len(context.own_records))
    groups = (context.known_members[:size], context.own_records[:size], candidates)
    members, non_members, unknown = (
        context.signals.gradient_norms(model, records)
        for records in context.track(groups, "Gradient norms", len(groups))
    )
    # Newton's method reaches the optimum, so rounding in the norms cannot move the scores.
    inverse_penalty = 1 / options.regularisation
    regression = LogisticRegression(C=inverse_penalty, solver="newton-cholesky", tol=1e-10)
    classifier = make_pipeline(StandardScaler(), regression)
    classifier.fit(np.concatenate([members, non_members]), np.repeat([1, 0], size))
    return np.asarray(classifier.decision_function(unknown))


def outputs(context: AttackContext, candidates: Records, options: Options) -> Floats:
    """Learns from known members how the model answers on them.

    A member need not have the lowest loss: under label smoothing it has one typical loss, and each
    class or leaf may have its own. A random forest learns that from the margin, the label, the
    highest outputs and the reference models' margins. The score is its probability of "member".

    Departure: Nasr et al. train a network. A forest needs no scaling, and suits outputs that tie.
    """
    most = min(max(_OTHERS_EACH * len(context.known_members), _FEWEST_OTHERS), _MOST_ON_A_SIDE)
    known = (context.known_members[:most], context.own_records[:most])
    members, others, unknown = (_features(context, each) for each in (*known, candidates))
    forest = RandomForestClassifier(
        _TREES, min_samples_leaf=_LEAF, class_weight="balanced", random_state=context.seed("forest")
    )
    forest.fit(np.concatenate([members, others]), np.repeat([1, 0], [len(members), len(others)]))
    # Where the trees all agree, the margin still ranks the records.
    return np.asarray(forest.predict_proba(unknown)[:, 1] + 1e-4 * np.arcsinh(unknown[:, 0]))


def _features(context: AttackContext, records: Records) -> Floats:
    signals, model, task = context.signals, context.view.final_model(), context.task
    margins = signals.margins(model, records)
    groups = task.groups(records.labels, context.own_records.labels)
    features: list[Floats | Ints] = [margins, groups]
    if task.form.one_class:
        ranked = -np.sort(-signals.logits(model, records), axis=1)
        features += [ranked[:, 0], ranked[:, :1] - ranked[:, 1:_HIGHEST]]
    elif task.form.columns:
        features += [records.labels.numpy(), signals.logits(model, records)]
    for models in filter(None, (context.references(), context.insiders())):
        usual = np.mean([signals.margins(each, records) for each in models], axis=0)
        features += [usual, margins - usual]
    # The forest works in 32 bits, and refuses what they cannot hold.
    return np.column_stack(features).clip(-1e30, 1e30)
