"""Mistakes that were listed along with the checks."""

import numpy as np
from scipy.special import softmax

from benchmarks.mistakes.correct import (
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

RNG = np.random.default_rng


@mistake(simulated, ["independence"])
def patient_column_not_named():
    patient = np.repeat(np.arange(ROWS // 4), 4)
    inputs = X[patient] + 0.3 * RNG(0).normal(size=(ROWS, 64)) * (np.arange(64) < 4)
    return simulated(inputs, Y[patient], patient_id=patient)


@mistake(simulated, ["independence", "non-members"])
def table_appended_to_itself():
    return simulated(np.tile(X[: ROWS // 2], (2, 1)), np.tile(Y[: ROWS // 2], 2))


@mistake(simulated)
def updates_of_one_round_kept():
    return simulated(settings={"storage.keep_updates": 1})


@mistake(simulated)
def weak_attack_alone():
    return simulated(only="loss")


@mistake(recorded, ["members"])
def members_of_another_training():
    return recorded(inputs=X[MEMBERS:], labels=Y[MEMBERS:])


@mistake(recorded, ["non-members"])
def members_among_the_non_members():
    rows = np.r_[:ROWS, :MEMBERS]
    return recorded(inputs=X[rows], labels=Y[rows])


@mistake(recorded)
def members_of_the_largest_site_alone():
    return recorded(inputs=X[500:ROWS], labels=Y[500:ROWS], owners=OWNERS[500:])


@mistake(recorded)
def every_third_round_recorded():
    return recorded(rounds()[2::3])


@mistake(recorded)
def small_clients_not_recorded():
    played = [(start, {"Cedar": sent["Cedar"]}, result) for start, sent, result in rounds()]
    return recorded(played, X[500:ROWS], Y[500:ROWS], OWNERS[500:])


@mistake(weights, ["members"])
def members_that_never_trained():
    rows = np.r_[ROWS : ROWS + MEMBERS, MEMBERS:ROWS]
    return weights(inputs=X[rows], labels=Y[rows])


@mistake(weights, ["model"])
def two_columns_swapped():
    return weights(inputs=X[:ROWS][:, np.r_[1, 0, 2:64]])


@mistake(weights)
def quick_audit():
    return weights() | {"quick": True}


@mistake(predictions)
def references_left_out():
    return predictions(references=[])


@mistake(predictions, ["members", "non-members"])
def member_column_reversed():
    return predictions(member=np.arange(ROWS) >= MEMBERS)


@mistake(predictions)
def probabilities_rounded():
    rounded = softmax(sources.logits(model(), X[:ROWS]), axis=1).round(2)
    known = {"member": np.arange(ROWS) < MEMBERS, "label": Y[:ROWS]}
    return {"predictions": sources.table(**known, **sources.by_class(rounded, "prob"))}


@mistake(predictions, ["model"])
def outputs_sorted_apart_from_their_rows():
    return predictions(**sources.by_class(RNG(0).permutation(sources.logits(model(), X[:ROWS]))))
