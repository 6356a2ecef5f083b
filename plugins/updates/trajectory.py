"""A record's gradient shows in its owner's update, in every round.

1. For each round, client and large tensor, take the product of the record's gradient with the
   client's update, in a metric that whitens the updates, over the gradient's length.
2. Turn it into a z-score: what that client shows beyond what the others predict, by the mean and
   covariance of the products on the attacker's own non-members.
3. Sum over the rounds, weighted by the record's error at the model's outputs.
4. Weigh the tensors and the metrics by what they show of known members, and make a z-score again.
5. If that finds few of the known members, repeat with the metrics that were left out.

The largest over clients is the membership score, and its client is the owner. The signal is
FedMIA's (Zhu et al., arXiv 2402.06289). The whitening is most of the strength.
"""

from collections.abc import Sequence

import numpy as np

from cia_cli.plugin import AttackContext, Floats, Matching, Records

from . import TrajectoryOptions
from .evidence import Evidence, Sighting, gather, standardised
from .null import surprise
from .views import views_of
from .weighing import learnt_weights

_MOST_FOR_METRICS = 2000
# The first suits the optimiser. The others are for defences, and for a recipe that was misstated.
_METRICS = {
    "sgd": ("pooled", "banded", "scaled", "pooled-adam"),
    "adam": ("pooled-adam", "banded-adam", "scaled-adam", "pooled"),
}
# Of the trained entries, in the largest tensors. Defences spare the small ones more.
_FIRST_SHARE, _SECOND_SHARE = 0.9, 0.95
# Of the known members, at 1% of the null. A declared recipe with no defence leaves less to try.
_ENOUGH_IF_PLAIN, _ENOUGH = 0.5, 0.9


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
    scores, null = _scores(context, candidates, options, sightings, len(column_of))
    return surprise(scores, null)


def in_aggregate(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    """The global model's change stands for the update of everyone who took part.

    A participant does not know who did. Its own update is the other client of step 2.
    """
    view = context.view
    took_part = np.ones((len(view.rounds), 1), dtype=bool)
    if view.name == "aggregate" and view.clients:
        clients = view.clients
        took_part = np.unique([np.isin(clients, r.participants) for r in view.rounds], axis=1)
    sightings = [
        Sighting(
            round,
            [round.result, *(update.load for update in round.updates)],
            [(0, column) for column in np.flatnonzero(columns).tolist()],
        )
        for round, columns in zip(view.rounds, took_part, strict=True)
    ]
    # Clients that shared rounds share evidence, so none is discounted by the others.
    return np.asarray(
        _scores(context, candidates, options, sightings, took_part.shape[1])[0].max(1)
    )


def _scores(
    context: AttackContext,
    candidates: Records,
    options: TrajectoryOptions,
    sightings: Sequence[Sighting],
    clients: int,
) -> tuple[Floats, Floats]:
    """Records x clients: the z-scores of the candidates, and those of the null."""
    own, known, recipe = context.own_records, _known(context, options), context.recipe
    # The metrics would make the records that fitted them look more ordinary than candidates.
    cut = min(options.null_records, len(own) // 2)
    for_null, for_metrics = own[:cut], own[cut:][:_MOST_FOR_METRICS]
    records = candidates + known + for_null
    role = np.repeat(["candidate", "known", "null"], [len(candidates), len(known), cut])
    null, first = role == "null", sightings[0]
    start, ends = first.round.start(), [context.view.final_model, *first.ends]

    def gathered(metrics: tuple[str, ...], share: float, views: int) -> Evidence | None:
        sizes = context.signals.matrix_sizes(start, ends, for_metrics, share)
        shown = views_of(recipe, own, views)
        how = Matching(own=for_metrics, tensors=tuple(sizes), metrics=metrics, views=shown)
        return gather(context, sightings, records, null, how, sizes, clients) if sizes else None

    def weighed(evidence: Evidence) -> Floats:
        weights = learnt_weights(evidence.z[role == "known"], evidence.z[null], evidence.expected)
        return standardised(weights @ evidence.z, null)

    likely, *others = _METRICS["sgd" if recipe.options.optimiser == "sgd" else "adam"]
    if (
        evidence := gathered((likely,), _FIRST_SHARE, 1 if options.quick else options.views)
    ) is None:
        return np.zeros((len(candidates), clients)), np.zeros((cut, clients))
    scores = weighed(evidence)
    best = scores.max(axis=1)
    found = best[role == "known"] > np.quantile(best[null], 0.99)
    enough = _ENOUGH_IF_PLAIN if recipe.declared and not recipe.defences.uses else _ENOUGH
    if found.sum() < enough * len(known) and (more := gathered(tuple(others), _SECOND_SHARE, 1)):
        scores = weighed(evidence + more)
    return scores[role == "candidate"], scores[null]


def _known(context: AttackContext, options: TrajectoryOptions) -> Records:
    """A participant learns nothing from its own records."""
    known, held = context.known_members, context.view.own_data
    if held is not None:
        known = known[np.flatnonzero(~np.isin(known.hashes, held.hashes))]
    return known[: options.known_members]
