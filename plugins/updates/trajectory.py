"""A record's gradient shows in its owner's update, in every round.

1. For each round, client and large tensor, take the product of the record's gradient with the
   client's update, in a metric that whitens the updates, over the gradient's length.
2. Turn it into a z-score: what that client shows beyond what the others predict, by the mean and
   covariance of the products on the attacker's own non-members.
3. Sum over the rounds, weighted by the gradient's length.
4. Weigh the tensors and the metrics by what they show of known members, and make a z-score again.
5. If that finds too few of the known members, add the other metrics, and then the gradients halfway
   through each round, matched with what the attacker's own records leave unexplained of the update.
6. Allow for how far the record would stand out if it were a member.

Where the clients augment, step 2 ends with a mixture over the record's views. The client with the
largest score is the owner. The signal is FedMIA's (Zhu et al., arXiv 2402.06289). The whitening is
most of the strength.
"""

from dataclasses import replace

import numpy as np

from cia_cli.plugin import AttackContext, Floats, Records

from . import TrajectoryOptions
from .effort import searched
from .evidence import ClientScores, surprise
from .likelihood import by_likelihood
from .search import RoundSearch, Sighting


def membership(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    return _at_the_server(context, candidates, options)[0]


def source(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    return _at_the_server(context, candidates, options)[1][:, : len(context.view.clients)]


def _at_the_server(
    context: AttackContext, candidates: Records, options: TrajectoryOptions
) -> tuple[Floats, Floats]:
    column_of = {client: column for column, client in enumerate(context.uncut_view.clients)}
    sightings = [
        Sighting(
            round,
            [update.load for update in round.updates],
            [(place, column_of[update.client]) for place, update in enumerate(round.updates)],
        )
        for round in context.uncut_view.rounds
        if round.updates
    ]
    search = RoundSearch(context, candidates, options, sightings, len(column_of))
    z = search.scores(evidence := _evidence(search))
    at_any, at_each = by_likelihood(surprise(z, z[search.null]), evidence.traces, search.known)
    return at_any[search.candidates], at_each[search.candidates]


def in_aggregate(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    """The global model's change stands for the update of everyone who took part.

    A participant does not know who did. Its own update is the other client of step 2.
    """
    view = context.uncut_view
    took_part = np.ones((len(view.rounds), 1), dtype=bool)
    if view.name == "aggregate" and view.clients:
        took_part = np.unique([np.isin(view.clients, r.participants) for r in view.rounds], axis=1)
    sightings = [
        Sighting(
            round,
            [round.result, *(update.load for update in round.updates)],
            [(0, column) for column in np.flatnonzero(columns).tolist()],
        )
        for round, columns in zip(view.rounds, took_part, strict=True)
    ]
    search = RoundSearch(context, candidates, options, sightings, took_part.shape[1])
    # Clients that shared rounds share evidence, so none is discounted by the others.
    z = search.scores(evidence := _evidence(search))
    return np.asarray(by_likelihood(z, evidence.traces, search.known)[0][search.candidates])


def _evidence(search: RoundSearch) -> ClientScores:
    """A plot by round has the looks that the whole training needed, and no others."""
    if (view := search.context.view) is search.context.uncut_view:
        return searched(search)[1]
    # The attacker's own records and known members choose the looks, so the candidates are spared.
    looks, _ = searched(replace(search, sought=search.sought[:0]))
    first, *rest = (search.evidence(look, view.rounds[-1].number) for look in looks)
    return sum(rest, first)
