"""A model answers differently on its members (Shokri et al., arXiv 1610.05820).

The attacker trains shadow models on its own records, so it knows their members. For each class,
an MLP learns "in" or "out" from the shadows' softmax vectors, and is then applied to the target's.
The score is the MLP's probability of "in".

Departures: the classes' scores are pooled, so that one threshold can set a false-positive rate.
A class of which the shadows lack members or non-members scores 0.5, and is not flagged by default.
Where labels are no classes, the task's groups stand for them, and the margin for the softmax.
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from cia_cli.plugin import AttackContext, Floats, Ints, NotApplicableError, Records

from . import PredictionOptions
from .references import unit_of_margins

_BATCH_SIZE = 200


def score(context: AttackContext, candidates: Records, options: PredictionOptions) -> Floats:
    by_shadow = zip(*_shadow_answers(context, options.examples), strict=True)
    vectors, labels, is_in = map(np.concatenate, by_shadow)
    answers, candidate_labels = _answers(context, context.view.final_model(), candidates)

    def classify() -> Floats:
        scores = np.full(len(candidates), 0.5)
        classes = np.unique(candidate_labels)
        for label in context.track(classes, "Fitting an MLP for each class", len(classes)):
            known, asked = labels == label, candidate_labels == label
            if len(np.unique(is_in[known])) == 2:
                mlp = _fit(vectors[known], is_in[known], options, context.seed(f"class {label}"))
                scores[asked] = mlp.predict_proba(answers[asked])[:, 1]
        return scores

    return context.cached((vectors, labels, is_in, answers, candidate_labels), classify)


def _answers(context: AttackContext, model: Any, records: Records) -> tuple[Floats, Ints]:
    groups = context.task.groups(records.labels, context.own_records.labels)
    if context.task.form.one_class:
        return softmax(context.signals.logits(model, records), axis=1), groups
    margins = context.signals.margins(model, records) - unit_of_margins(context)
    return np.arcsinh(margins)[:, None], groups


def _shadow_answers(context: AttackContext, most: int) -> Iterator[tuple[Floats, Ints, Ints]]:
    """Each shadow's softmax on as many of its members as of its non-members."""
    for shadow in context.shadows():
        size = min(len(shadow.members), len(shadow.non_members), most)
        if not size:
            raise NotApplicableError(
                "It needs shadow models whose members are known.", "Audit the model with --weights."
            )
        rows = np.concatenate([shadow.members[:size], shadow.non_members[:size]])
        answers, groups = _answers(context, shadow.model, context.own_records[rows])
        yield answers, groups, np.repeat([1, 0], size)


def _fit(vectors: Floats, is_in: Ints, options: PredictionOptions, seed: int) -> MLPClassifier:
    batch_size = min(_BATCH_SIZE, len(vectors))
    epochs = math.ceil(options.steps / math.ceil(len(vectors) / batch_size))
    # A smooth network and a fixed number of steps keep rounding in the inputs out of the scores.
    mlp = MLPClassifier(
        (options.hidden,),
        activation="tanh",
        learning_rate_init=0.01,
        batch_size=batch_size,
        max_iter=epochs,
        n_iter_no_change=epochs,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mlp.fit(vectors, is_in)
