"""Learns from known members how the model answers on them (after Nasr et al., arXiv 1812.00910).

A member need not have the lowest loss: under label smoothing it has one typical loss, and each
class or leaf may have its own. A random forest learns that from the margin, the label, the highest
outputs and the reference models' margins. The score is its probability of "member".

Departure: Nasr et al. train a network. A forest needs no scaling, and suits outputs that tie.
"""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from cia_cli.plugin import AttackContext, Floats, Ints, Options, Records

_MOST_ON_A_SIDE, _HIGHEST, _TREES, _LEAF = 10_000, 3, 100, 10


def score(context: AttackContext, candidates: Records, options: Options) -> Floats:
    known = (context.known_members[:_MOST_ON_A_SIDE], context.own_records[:_MOST_ON_A_SIDE])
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
    features: list[Floats | Ints] = [
        margins,
        task.groups(records.labels, context.own_records.labels),
    ]
    if task.form.one_class:
        ranked = -np.sort(-signals.logits(model, records), axis=1)
        features += [ranked[:, 0], ranked[:, :1] - ranked[:, 1:_HIGHEST]]
    elif task.form.columns:
        features += [records.labels.numpy(), signals.logits(model, records)]
    if references := [signals.margins(each, records) for each in context.references()]:
        usual = np.mean(references, axis=0)
        features += [usual, margins - usual]
    # The forest works in 32 bits, and refuses what they cannot hold.
    return np.column_stack(features).clip(-1e30, 1e30)
