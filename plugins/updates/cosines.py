"""Attacks on the cosines of a record's gradient with the updates, over the whole model."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr

from cia_cli.plugin import AttackContext, Floats, NotApplicableError, Options, Records, Round

from . import PlainOptions
from .evidence import null_size, surprise

_FEWEST_OF_A_CLASS, _FEWEST_UPDATES = 30, 3
_TINY = 1e-24


def plain_source(context: AttackContext, candidates: Records, options: PlainOptions) -> Floats:
    """`trajectory-plain`, with no whitening and no weights.

    Each round's cosines become z-scores against the attacker's own records of the same class. Their
    sum over a client's rounds becomes a z-score again.
    """
    size = null_size(context, options.null_records, len(context.own_records))
    records = candidates + context.own_records[:size]
    own = np.arange(len(records)) >= len(candidates)
    groups = context.task.groups(records.labels, context.own_records.labels)

    def z_scores(cosines: Floats) -> Floats:
        z = surprise(cosines, cosines[own])
        for group in np.flatnonzero(np.bincount(groups[own]) >= _FEWEST_OF_A_CLASS):
            alike = groups == group
            z[alike] = surprise(cosines[alike], cosines[alike & own])
        return z

    rounds = [round for round in context.view.rounds if round.updates]
    sums, turns = _by_client(context, rounds, records, z_scores)
    totals = sums / np.sqrt(turns)
    return surprise(totals, totals[own])[~own]


def plain_membership(context: AttackContext, candidates: Records, options: PlainOptions) -> Floats:
    return np.asarray(plain_source(context, candidates, options).max(axis=1))


def fedmia_source(context: AttackContext, candidates: Records, options: Options) -> Floats:
    """FedMIA-II (Zhu et al., arXiv 2402.06289): the other clients are the null for each one.

    In each round, a normal is fitted to the cosines of a record's gradient with the other clients'
    updates. A client's score is the mean over its rounds of that normal's CDF at its own cosine.

    Departures: the paper tests one given client; the membership score here is the largest over all.
    No outliers are dropped from the null. Rounds with fewer than three updates are passed over.
    """
    rounds = [round for round in context.view.rounds if len(round.updates) >= _FEWEST_UPDATES]
    if not rounds:
        raise NotApplicableError(
            f"fedmia needs a round with at least {_FEWEST_UPDATES} stored updates.",
            "Use trajectory, which needs only one.",
        )
    sums, turns = _by_client(context, rounds, candidates, _among_others)
    return sums / turns


def fedmia_membership(context: AttackContext, candidates: Records, options: Options) -> Floats:
    return np.asarray(fedmia_source(context, candidates, options).max(axis=1))


def _by_client(
    context: AttackContext, rounds: list[Round], records: Records, score: Callable[[Floats], Floats]
) -> tuple[Floats, Floats]:
    """The scored cosines summed over each client's rounds, and how many those are, at least 1."""
    column_of = {client: column for column, client in enumerate(context.view.clients)}
    sums, turns = np.zeros((len(records), len(column_of))), np.zeros(len(column_of))
    for round in context.track(rounds, "Matching gradients with updates", len(rounds)):
        ends = [update.load for update in round.updates]
        columns = [column_of[update.client] for update in round.updates]
        sums[:, columns] += score(context.signals.cosines(round.start(), ends, records))
        turns[columns] += 1
    return sums, np.maximum(turns, 1)


def _among_others(cosines: Floats) -> Floats:
    others = cosines.shape[1] - 1
    centred = cosines - cosines.mean(axis=1, keepdims=True)
    mean = -centred / others
    variance = (np.square(centred).sum(axis=1, keepdims=True) - centred**2) / others - mean**2
    return np.asarray(ndtr((centred - mean) / np.sqrt(np.maximum(variance, _TINY))))
