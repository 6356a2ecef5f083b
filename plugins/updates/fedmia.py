"""FedMIA-II (Zhu et al., arXiv 2402.06289): the other clients are the null for each one.

In each round, a normal is fitted to the cosines of a record's gradient with the other clients'
updates. A client's score is the mean over its rounds of that normal's CDF at its own cosine.

Departures: the paper tests one given client; the membership score here is the largest over all.
No outliers are dropped from the null. Rounds with fewer than three updates are passed over.
"""

import numpy as np
from scipy.special import ndtr

from cia_cli.plugin import AttackContext, Floats, NotApplicableError, Options, Records

_FEWEST_UPDATES = 3
_TINY = 1e-24


def source(context: AttackContext, candidates: Records, options: Options) -> Floats:
    rounds = [round for round in context.view.rounds if len(round.updates) >= _FEWEST_UPDATES]
    if not rounds:
        raise NotApplicableError(
            f"fedmia needs a round with at least {_FEWEST_UPDATES} stored updates.",
            "Use trajectory, which needs only one.",
        )
    column_of = {client: column for column, client in enumerate(context.view.clients)}
    total, turns = np.zeros((len(candidates), len(column_of))), np.zeros(len(column_of))
    for round in context.track(rounds, "Matching gradients with updates", len(rounds)):
        ends = [update.load for update in round.updates]
        columns = [column_of[update.client] for update in round.updates]
        total[:, columns] += _among_others(context.signals.cosines(round.start(), ends, candidates))
        turns[columns] += 1
    return np.asarray(total / np.maximum(turns, 1))


def membership(context: AttackContext, candidates: Records, options: Options) -> Floats:
    return np.asarray(source(context, candidates, options).max(axis=1))


def _among_others(cosines: Floats) -> Floats:
    others = cosines.shape[1] - 1
    centred = cosines - cosines.mean(axis=1, keepdims=True)
    mean = -centred / others
    variance = (np.square(centred).sum(axis=1, keepdims=True) - centred**2) / others - mean**2
    return np.asarray(ndtr((centred - mean) / np.sqrt(np.maximum(variance, _TINY))))
