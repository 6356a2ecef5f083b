"""The owner's local model fits a record best (Hu et al., arXiv 2310.00222).

Each client's latest local model scores the record, and the lowest loss wins. Losses are compared
as logit margins, which rank the same way and do not tie at zero.

Departures: Hu et al. report the best round, which takes the truth to pick; we use the last. If
not every client trains in that round, the others' latest models stand in.
"""

import numpy as np

from cia_cli.plugin import AttackContext, Floats, Options, Records


def score(context: AttackContext, candidates: Records, options: Options) -> Floats:
    latest = {update.client: update for round in context.view.rounds for update in round.updates}
    clients = context.view.clients
    margins = [
        context.signals.margins(latest[client].load(), candidates)
        if client in latest
        else np.full(len(candidates), -np.inf)
        for client in context.track(clients, "Scoring local models", len(clients))
    ]
    return np.stack(margins, axis=1)
