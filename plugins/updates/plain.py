"""`trajectory-plain`: cosines over the whole model, with no whitening and no weights.

Each round's cosines become z-scores against the attacker's own records of the same class. Their
sum over a client's rounds becomes a z-score again.
"""

import numpy as np

from cia_cli.plugin import AttackContext, Floats, Records

from . import PlainOptions
from .null import null_size, surprise

_FEWEST_OF_A_CLASS = 30


def membership(context: AttackContext, candidates: Records, options: PlainOptions) -> Floats:
    return np.asarray(source(context, candidates, options).max(axis=1))


def source(context: AttackContext, candidates: Records, options: PlainOptions) -> Floats:
    size = null_size(context, options.null_records, len(context.own_records))
    records = candidates + context.own_records[:size]
    own = np.arange(len(records)) >= len(candidates)
    groups = context.task.groups(records.labels, context.own_records.labels)
    column_of = {client: column for column, client in enumerate(context.view.clients)}
    sums, turns = np.zeros((len(records), len(column_of))), np.zeros(len(column_of))
    rounds = [round for round in context.view.rounds if round.updates]
    for round in context.track(rounds, "Matching gradients with updates", len(rounds)):
        ends = [update.load for update in round.updates]
        cosines = context.signals.cosines(round.start(), ends, records)
        z = surprise(cosines, cosines[own])
        for group in np.flatnonzero(np.bincount(groups[own]) >= _FEWEST_OF_A_CLASS):
            alike = groups == group
            z[alike] = surprise(cosines[alike], cosines[alike & own])
        columns = [column_of[update.client] for update in round.updates]
        sums[:, columns] += z
        turns[columns] += 1
    totals = sums / np.sqrt(np.maximum(turns, 1))
    return surprise(totals, totals[own])[~own]
