"""A record's gradient shows in its owner's update, in every round.

1. For each round, client and large tensor, take the product of the record's gradient with the
   client's update, in a metric that whitens the updates, over the gradient's length.
2. Turn it into a z-score: what that client shows beyond what the others predict, by the mean and
   covariance of the products on the attacker's own non-members.
3. Sum over the rounds, weighted by the record's error at the model's outputs.
4. Weigh the tensors and the metrics by what they show of known members, and make a z-score again.
5. If that finds too few of the known members, add the metrics and the views that were left out.

The largest over clients is the membership score, and its client is the owner. The signal is
FedMIA's (Zhu et al., arXiv 2402.06289). The whitening is most of the strength.
"""

from dataclasses import replace

import numpy as np

from cia_cli.plugin import AttackContext, Floats, Records

from . import TrajectoryOptions
from .evidence import surprise
from .search import RoundSearch, Sighting
from .views import guessed_views, mirrored, views_of

# The first suits the optimiser. The others are for defences, and for a recipe that was misstated.
_METRICS = {
    "sgd": ("pooled", "banded", "scaled", "pooled-adam"),
    "adam": ("pooled-adam", "banded-adam", "scaled-adam", "pooled"),
    "adapter": ("own", "pooled", "banded", "own-adam"),
}
# Of the trained entries, in the largest tensors. Defences spare the small ones more.
_FIRST_SHARE, _SECOND_SHARE = 0.9, 0.95
# Of the known members, at 1% of the null. A declared recipe with no defence leaves less to try.
_ENOUGH_IF_PLAIN, _ENOUGH = 0.5, 0.9
_CLEAR_SEPARATION, _MIRRORED_SHARE = 3, 0.5


def membership(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    return np.asarray(source(context, candidates, options).max(axis=1))


def source(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    column_of = {client: column for column, client in enumerate(context.view.clients)}
    sightings = [
        Sighting(
            round,
            [update.load for update in round.updates],
            [(place, column_of[update.client]) for place, update in enumerate(round.updates)],
        )
        for round in context.view.rounds
        if round.updates
    ]
    search = RoundSearch(context, candidates, options, sightings, len(column_of))
    scores = _scores(search)
    return surprise(scores[search.candidates], scores[search.null])


def in_aggregate(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    """The global model's change stands for the update of everyone who took part.

    A participant does not know who did. Its own update is the other client of step 2.
    """
    view = context.view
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
    return np.asarray(_scores(search)[search.candidates].max(axis=1))


def _scores(search: RoundSearch) -> Floats:
    """Records x clients."""
    recipe, own, options = search.context.recipe, search.own, search.options
    optimiser = "sgd" if recipe.options.optimiser == "sgd" else "adam"
    likely, *others = _METRICS["adapter" if search.context.signals.is_adapted else optimiser]
    evidence = search.evidence([likely], _FIRST_SHARE, views_of(recipe, own, options.views))
    enough = _ENOUGH_IF_PLAIN if recipe.declared and not recipe.defences.uses else _ENOUGH
    if search.found(evidence) < enough:
        evidence += search.evidence(others, _SECOND_SHARE, views_of(recipe, own, 1))
    if search.found(evidence) < enough and not recipe.declared and own.stored.ndim == 4:
        # A known member's mirror image shows as the member does only if the clients augment.
        trial, either = replace(search, sought=search.sought[:0]), [likely, others[-1]]
        shown = trial.separation(trial.evidence(either, _FIRST_SHARE, {"mirrored": mirrored}))
        if shown > max(_CLEAR_SEPARATION, _MIRRORED_SHARE * search.separation(evidence)):
            views = guessed_views(recipe, own, options.views)
            evidence += search.evidence(either, _FIRST_SHARE, views)
    return search.scores(evidence)
