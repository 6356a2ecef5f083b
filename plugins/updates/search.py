"""Looks for records in the rounds, beside members and non-members that the attacker knows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from cia_cli.plugin import AttackContext, Floats, Matching, NotApplicableError, Records, Round

from . import TrajectoryOptions
from .evidence import SIZE_POWER, ClientScores, learnt_weights, null_size, of_round, standardised
from .models import Loader, gradient_points, without_decay
from .views import Views

_FEWEST_OWN, _MOST_FOR_METRICS, _KNOWN_FOR_LOSSES = 4, 2000, 32
# By about so much, deflation raises a member's z-score.
_GAIN_BY_DEFLATION = 1.2


@dataclass(frozen=True)
class Sighting:
    """What an adversary saw of one round."""

    round: Round
    ends: Sequence[Loader]
    """The models that training led to."""
    credited: Sequence[tuple[int, int]]
    """Pairs of an end and a client, by their places: whose records may be in which."""


class Look(NamedTuple):
    """One way of matching the records with the rounds."""

    metrics: Sequence[str]
    share: float
    """Of the trained entries, in the largest tensors."""
    views: Views
    halfway: bool
    """Whether the gradients are taken halfway through each round, rather than at its start."""
    deflated: bool


@dataclass
class RoundSearch:
    context: AttackContext
    sought: Records
    options: TrajectoryOptions
    sightings: Sequence[Sighting]
    clients: int

    def __post_init__(self) -> None:
        context, options = self.context, self.options
        own, known, held = context.own_records, context.known_members, context.view.own_data
        if len(own) < _FEWEST_OWN:
            raise NotApplicableError(
                f"The attacker has {len(own)} records of its own, and needs {_FEWEST_OWN}.",
                "Give more non-members.",
            )
        if held is not None:
            # A participant takes its own update out, and its own records with it.
            known = known[np.flatnonzero(~np.isin(known.hashes, held.hashes))]
        known = known[: options.known_members]
        cut = null_size(context, options.null_records, len(own) // 2)
        role = np.repeat(["candidate", "known", "null"], [len(self.sought), len(known), cut])
        self.known, self.null = role == "known", role == "null"
        self.candidates = role == "candidate"
        self.records, self._some_known = self.sought + known + own[:cut], known[:_KNOWN_FOR_LOSSES]
        self.own = own[cut:][:_MOST_FOR_METRICS]
        """They fit the metrics, in which they then look too ordinary to serve as the null."""

    def evidence(self, look: Look, last_round: float = np.inf) -> ClientScores:
        """Each client's z-scores over its rounds, up to that one."""
        context, first = self.context, self.sightings[0]
        metrics, share, views, halfway, deflated = look
        later = [context.uncut_view.final_model, *first.ends]
        sizes = context.signals.matrix_sizes(first.round.start(), later, self.own, share)
        squares = np.zeros((len(self.records), self.clients))
        if not sizes:
            return ClientScores(squares[:, None], np.ones(1), squares + 1)
        how = Matching(
            own=self.own, tensors=(*sizes,), metrics=(*metrics,), views=views, deflated=deflated
        )
        expected = np.array(list(sizes.values())) ** SIZE_POWER * _GAIN_BY_DEFLATION**deflated
        parts = len(metrics) * (len(sizes) + (len(views) > 1))
        sums = np.zeros((len(self.records), parts, self.clients))
        rounds = [seen.round for seen in self.sightings]
        points = gradient_points(context, rounds, self._some_known) if halfway else repeat(None)
        count = sum(round.number <= last_round for round in rounds)
        pairs = zip(self.sightings[:count], points, strict=False)
        for seen, point in context.track(pairs, "Matching gradients with updates", count):
            start, how = seen.round.start(), replace(how, taken_at=point)
            ends = [without_decay(start, load) for load in seen.ends]
            matches, lengths = context.signals.matches(seen.round, ends, self.records, how)
            by_metric = np.moveaxis(matches, 2, 0)
            one, *rest = (of_round(each, lengths, self.null, expected) for each in by_metric)
            found = sum(rest, one)
            for place, client in seen.credited:
                sums[:, :, client] += found.traces * found.z[:, :, place]
                squares[:, client] += found.traces[:, 0] ** 2
        traces = np.sqrt(np.maximum(squares, np.finfo(float).tiny))
        return ClientScores(standardised(sums / traces[:, None], self.null), found.expected, traces)

    def scores(self, evidence: ClientScores) -> Floats:
        """Records x clients."""
        weights = learnt_weights(evidence.z[self.known], evidence.z[self.null], evidence.expected)
        return standardised(weights @ evidence.z, self.null)

    def found(self, evidence: ClientScores) -> float:
        """The share of the known members that score above 99% of the null. With none, all."""
        best = self.scores(evidence).max(axis=1)
        above = best[self.known] > np.quantile(best[self.null], 0.99)
        return float(above.mean()) if len(above) else 1

    def separation(self, evidence: ClientScores) -> float:
        """By how many standard errors the known members outrank the null."""
        tried = ~self.candidates
        ranks = rankdata(self.scores(evidence)[tried].max(axis=1)) / tried.sum()
        known = self.known[tried]
        error = np.sqrt((1 / known.sum() + 1 / (~known).sum()) / 12)
        return float((ranks[known].mean() - ranks[~known].mean()) / error)
