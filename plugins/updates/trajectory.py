"""A record's gradient shows in its owner's update, in every round.

1. For each round and client, take the cosine of the record's gradient with the client's update.
2. Turn it into a z-score: what that client shows beyond what the others predict, by the mean and
   covariance of the cosines on the attacker's own non-members.
3. Sum over the rounds, weighted by 1 - p(label): a record that the model already fits adds nothing
   to an update. Make a z-score of that sum in the same way.

The largest over clients is the membership score, and its client is the owner. The signal is
FedMIA's (Zhu et al., arXiv 2402.06289). The cosines are whitened, which is most of the strength.
The plain form has no whitening and no weights, and a null for each class.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy.linalg import pinvh
from scipy.special import expit
from sklearn.covariance import ledoit_wolf

from cia_cli.plugin import AttackContext, Floats, Records, Round

from . import TrajectoryOptions
from .decay import Weights, without_decay

_FEWEST_OF_A_CLASS = 30
_TINY = 1e-12


def membership(
    context: AttackContext, candidates: Records, options: TrajectoryOptions, whiten: bool = True
) -> Floats:
    return np.asarray(source(context, candidates, options, whiten).max(axis=1))


def source(
    context: AttackContext, candidates: Records, options: TrajectoryOptions, whiten: bool = True
) -> Floats:
    column_of = {client: column for column, client in enumerate(context.view.clients)}
    evidence = _Evidence(context, candidates, options, len(column_of), whiten)
    for round in _tracked(context, [round for round in context.view.rounds if round.updates]):
        start = round.start()
        z = evidence.z_scores(start, [update.load for update in round.updates])
        evidence.add(start, z, [column_of[update.client] for update in round.updates])
    totals = evidence.totals()
    return surprise(totals, totals[evidence.own])[~evidence.own]


plain_membership, plain_source = partial(membership, whiten=False), partial(source, whiten=False)


def in_aggregate(context: AttackContext, candidates: Records, options: TrajectoryOptions) -> Floats:
    """The global model's change stands for the update of everyone who took part.

    A participant does not know who did. Its own update is the other client of step 2.
    """
    view = context.view
    took_part = np.ones((len(view.rounds), 1), dtype=bool)
    if view.name == "aggregate" and view.clients:
        clients = view.clients
        took_part = np.unique([np.isin(clients, r.participants) for r in view.rounds], axis=1)
    evidence = _Evidence(context, candidates, options, took_part.shape[1], whiten=True)
    for round, columns in zip(_tracked(context, view.rounds), took_part, strict=True):
        start = round.start()
        z = evidence.z_scores(start, [round.result, *(update.load for update in round.updates)])
        evidence.add(start, z[:, :1], np.flatnonzero(columns).tolist())
    # Clients that shared rounds share evidence, so none is discounted by the others.
    each = [surprise(total[:, None], total[evidence.own, None]) for total in evidence.totals().T]
    return np.asarray(np.max(each, axis=0)[~evidence.own, 0])


class _Evidence:
    """Of the candidates, and of the attacker's own records, which serve as the null."""

    def __init__(
        self,
        context: AttackContext,
        candidates: Records,
        options: TrajectoryOptions,
        columns: int,
        whiten: bool,
    ) -> None:
        self.signals, self.whiten = context.signals, whiten
        self.records = candidates + context.own_records[: options.null_records]
        self.groups = context.task.groups(self.records.labels, context.own_records.labels)
        self.own = np.arange(len(self.records)) >= len(candidates)
        self.sums, self.squared_weights = np.zeros((2, len(self.records), columns))

    def z_scores(self, start: Weights, ends: Sequence[Callable[[], Weights]]) -> Floats:
        if self.whiten:
            ends = [without_decay(start, load) for load in ends]
        cosines = self.signals.cosines(start, ends, self.records, self.whiten)
        # One null for all classes keeps what a client's mix of classes says about the owner.
        z, labels = surprise(cosines, cosines[self.own]), self.groups
        if not self.whiten:
            for label in np.flatnonzero(np.bincount(labels[self.own]) >= _FEWEST_OF_A_CLASS):
                of_class = labels == label
                z[of_class] = surprise(cosines[of_class], cosines[of_class & self.own])
        return z

    def add(self, start: Weights, z: Floats, columns: list[int]) -> None:
        weights = np.ones((len(z), 1))
        if self.whiten:
            weights = expit(-self.signals.margins(start, self.records))[:, None]
        self.sums[:, columns] += weights * z
        self.squared_weights[:, columns] += weights**2

    def totals(self) -> Floats:
        lengths = np.sqrt(np.maximum(self.squared_weights, np.finfo(float).tiny))
        return np.asarray(self.sums / lengths)


def surprise(values: Floats, null: Floats) -> Floats:
    """z_k = (P (c - mean))_k / sqrt(P_kk), where P inverts the null's shrunk covariance."""
    mean, spread = null.mean(axis=0), np.maximum(null.std(axis=0), _TINY)
    precision = pinvh(ledoit_wolf((null - mean) / spread)[0])
    beyond_others = (values - mean) / spread @ precision
    return np.asarray(beyond_others / np.sqrt(np.maximum(precision.diagonal(), _TINY)))


def _tracked(context: AttackContext, rounds: Sequence[Round]) -> Iterator[Round]:
    return context.track(rounds, "Matching gradients with updates", len(rounds))
