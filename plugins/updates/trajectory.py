"""A record's gradient shows in its owner's update, in every round.

1. For each round and client, take the cosine of the record's gradient with the client's update.
2. Turn it into a z-score: what that client shows beyond what the others predict, by the mean and
   covariance of the cosines on the attacker's own non-members.
3. Sum over the rounds, and make a z-score of that in the same way.

The largest over clients is the membership score, and its client is the owner. The signal is
FedMIA's (Zhu et al., arXiv 2402.06289). The cosines are whitened, which is most of the strength.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import pinvh
from sklearn.covariance import ledoit_wolf

from cia_cli.plugin import AttackContext, Floats, Records, Round

from . import TrajectoryOptions

_FEWEST_OF_A_CLASS = 30
_TINY = 1e-12


def source(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    column_of = {client: column for column, client in enumerate(context.view.clients)}
    own = context.own_records[: options.null_records]
    total = np.zeros((len(candidates) + len(own), len(column_of)))
    rounds = [round for round in context.view.rounds if round.updates]
    for round, z in _z_scores(context, rounds, candidates, own, options, of_result=False):
        total[:, [column_of[update.client] for update in round.updates]] += z
    return surprise(total, total[len(candidates) :])[: len(candidates)]


def membership(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    return np.asarray(source(context, candidates, options).max(axis=1))


def in_aggregate(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    """The global model's change is the one client. A participant's own update is a second."""
    own, rounds = context.own_records[: options.null_records], context.view.rounds
    each = _z_scores(context, rounds, candidates, own, options, of_result=True)
    return np.asarray(np.mean([z[: len(candidates), 0] for _, z in each], axis=0))


def _z_scores(
    context: AttackContext,
    rounds: Sequence[Round],
    candidates: Records,
    own: Records,
    options: TrajectoryOptions,
    of_result: bool,
) -> Iterator[tuple[Round, Floats]]:
    """Each round's z-scores, of the candidates and then of the attacker's own records."""
    records, whiten = candidates + own, options.form == "whitened"
    labels, is_own = records.labels.numpy(), np.arange(len(records)) >= len(candidates)
    # One null for all classes keeps what a client's mix of classes says about the owner.
    common = np.flatnonzero(np.bincount(labels[is_own]) >= _FEWEST_OF_A_CLASS)
    apart = [] if whiten else common.tolist()
    for round in context.track(rounds, "Matching gradients with updates", len(rounds)):
        ends = [round.result] * of_result + [update.load for update in round.updates]
        cosines = context.signals.cosines(round.start(), ends, records, whiten)
        z = surprise(cosines, cosines[is_own])
        for of_class in (labels == label for label in apart):
            z[of_class] = surprise(cosines[of_class], cosines[of_class & is_own])
        yield round, z


def surprise(values: Floats, null: Floats) -> Floats:
    """z_k = (P (c - mean))_k / sqrt(P_kk), where P inverts the null's shrunk covariance."""
    mean, spread = null.mean(axis=0), np.maximum(null.std(axis=0), _TINY)
    precision = pinvh(ledoit_wolf((null - mean) / spread)[0])
    beyond_others = (values - mean) / spread @ precision
    return np.asarray(beyond_others / np.sqrt(np.maximum(precision.diagonal(), _TINY)))
