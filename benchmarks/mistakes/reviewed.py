"""Mistakes that a model thought of from the user docs, without having seen the checks."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from benchmarks.mistakes.correct import (
    LOOP,
    MEMBERS,
    OWNERS,
    ROWS,
    X,
    Y,
    mistake,
    model,
    predictions,
    recorded,
    rounds,
    simulated,
    weights,
)
from tests.handover import sources
from tests.handover.recordings import NAMES, dense, with_tanh

RNG = np.random.default_rng


@mistake(simulated)
def outcome_proxy_left_in():
    return simulated(billing_code=10 * Y[:ROWS] + RNG(0).normal(size=ROWS))


@mistake(simulated, ["independence", "non-members"])
def visits_without_an_identifier():
    patient = np.repeat(np.arange(ROWS // 4), 4)
    return simulated(X[patient] + 0.03 * RNG(0).normal(size=(ROWS, 64)), Y[patient])


@mistake(simulated)
def codes_for_missing_values_left_in():
    return simulated(np.where(RNG(0).random((ROWS, 64)) < 0.02, 999_999, X[:ROWS]))


@mistake(recorded)
def global_model_recorded_as_update():
    return recorded([(a, {c: (b, n) for c, (_, n) in sent.items()}, b) for a, sent, b in rounds()])


@mistake(recorded)
def difference_with_the_wrong_sign():
    loop = replace(LOOP, recorded=lambda start, local, _: {n: start[n] - local[n] for n in start})
    return recorded(loop.play(), kind="difference")


@mistake(recorded, ["members"])
def clients_named_by_arrival():
    rng = RNG(0)
    return recorded(
        [
            (start, dict(zip(rng.permutation(NAMES[:3]), sent.values(), strict=True)), result)
            for start, sent, result in rounds()
        ]
    )


@mistake(recorded)
def recorder_started_after_a_resume():
    return recorded(rounds()[-2:])


@mistake(recorded, ["model"])
def pooled_scaling_where_each_site_had_its_own():
    site = np.r_[OWNERS, RNG(0).integers(3, size=ROWS - MEMBERS)]
    raw = X[:ROWS] * RNG(1).uniform(0.5, 2, (3, 64))[site] + RNG(2).normal(size=(3, 64))[site]
    return recorded(inputs=(X.std(axis=0) * (raw - raw.mean(0)) / raw.std(0)).astype(np.float32))


@mistake(weights, ["members"])
def members_exported_before_undersampling():
    rows = np.r_[:MEMBERS, ROWS : ROWS + 2 * MEMBERS, MEMBERS:ROWS]
    return weights(inputs=X[rows], labels=Y[rows], members=3 * MEMBERS)


@mistake(weights, ["model"])
def best_checkpoint_in_place_of_the_shipped_one():
    return weights(model(epochs=5))


@mistake(weights, ["model"])
def factory_with_another_activation():
    return weights(factory=with_tanh)


@mistake(weights, ["non-members"])
def non_members_from_a_curated_set():
    own = softmax(sources.logits(model(), X), axis=1)[np.arange(len(Y)), Y]
    easy = np.flatnonzero((own > 0.9) & (np.arange(len(Y)) >= MEMBERS))
    rows, accuracy = np.r_[:MEMBERS, easy], sources.accuracy(model(), X[easy], Y[easy])
    return weights(inputs=X[rows], labels=Y[rows]) | {"settings": {"records.accuracy": accuracy}}


@mistake(predictions)
def references_that_saw_their_rows():
    return predictions([sources.fitted(dense, X[:ROWS], Y[:ROWS], 60, seed=1)])


@mistake(predictions, ["members"])
def out_of_fold_outputs_for_the_members():
    outputs = sources.logits(model(), X[:ROWS])
    for held in np.array_split(np.arange(MEMBERS), 5):
        kept = np.setdiff1d(np.arange(MEMBERS), held)
        outputs[held] = sources.logits(sources.fitted(dense, X[kept], Y[kept], 60), X[held])
    return predictions(**sources.by_class(outputs))


@mistake(predictions, ["model"])
def label_overwritten_by_the_prediction():
    return predictions(label=sources.logits(model(), X[:ROWS]).argmax(axis=1))


@mistake(predictions, ["members", "non-members"])
def member_flag_joined_on_a_reset_index():
    return predictions(member=RNG(0).permutation(ROWS) < MEMBERS)
