"""Looks for records in the rounds, beside members and non-members that the attacker knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.stats import rankdata

from cia_cli.plugin import AttackContext, Floats, Matching, NotApplicableError, Records, Round

from . import TrajectoryOptions
from .evidence import SIZE_POWER, ClientScores, learnt_weights, null_size, of_round, standardised
from .views import Views

Weights = dict[str, torch.Tensor]
Loader = Callable[[], Weights]

_FEWEST_OWN, _MOST_FOR_METRICS, _KNOWN_FOR_LOSSES = 4, 2000, 32
_ROUNDS_SERVED, _MOST_CHANGE_IN_LOSS = 3, 0.1
_DECAY_STRIDE = 7
# Of the update's length. Less than this is taken for the estimate's own error.
_LEAST_DECAY = 0.1


@dataclass(frozen=True)
class Sighting:
    """What an adversary saw of one round."""

    round: Round
    ends: Sequence[Loader]
    """The models that training led to."""
    credited: Sequence[tuple[int, int]]
    """Pairs of an end and a client, by their places: whose records may be in which."""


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

    def evidence(self, metrics: Sequence[str], share: float, views: Views) -> ClientScores:
        """Each client's z-scores over its rounds, in the tensors that hold that `share` of all."""
        context, first = self.context, self.sightings[0]
        later = [context.view.final_model, *first.ends]
        # What an adapter learns hardly changes what flows through it: one metric serves all rounds.
        share, at = (1, first.round.result) if context.signals.is_adapted else (share, None)
        sizes = context.signals.matrix_sizes(first.round.start(), later, self.own, share)
        if not sizes:
            return ClientScores(np.zeros((len(self.records), 1, self.clients)), np.ones(1))
        how = Matching(
            own=self.own, tensors=tuple(sizes), metrics=tuple(metrics), views=views, fitted_at=at
        )
        expected = np.array(list(sizes.values())) ** SIZE_POWER
        parts = len(metrics) * (len(sizes) + (len(views) > 1))
        sums, squares = (np.zeros((len(self.records), n, self.clients)) for n in (parts, 1))
        points = gradient_points(context, [s.round for s in self.sightings], self._some_known)
        pairs = zip(self.sightings, points, strict=True)
        for seen, point in context.track(pairs, "Matching gradients with updates", len(points)):
            start, how = seen.round.start(), replace(how, taken_at=point)
            ends = [without_decay(start, load) for load in seen.ends]
            matches, errors = context.signals.matches(seen.round, ends, self.records, how)
            by_metric = np.moveaxis(matches, 2, 0)
            one, *rest = (of_round(each, errors, self.null, expected) for each in by_metric)
            found = sum(rest, one)
            # A record that the model already fits adds nothing to an update.
            weights = errors.mean(axis=1)[:, None]
            for place, client in seen.credited:
                sums[:, :, client] += weights * found.z[:, :, place]
                squares[:, :, client] += weights**2
        totals = sums / np.sqrt(np.maximum(squares, np.finfo(float).tiny))
        return ClientScores(standardised(totals, self.null), found.expected)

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


def gradient_points(
    context: AttackContext, rounds: Sequence[Round], members: Records
) -> list[Loader | None]:
    """Where an adapter's gradients are taken. While it learns slowly, one pass serves three rounds.

    For each round, that is the result of the first of its three, or None for its own start.
    A record's gradient turns as the model fits it, so the `members`' loss must be about the same.
    """
    if not (context.signals.is_adapted and len(members)):
        return [None] * len(rounds)
    points: list[Loader | None] = []
    first = rounds[0]
    for round in rounds:
        first = first if round.number - first.number < _ROUNDS_SERVED else round
        models = round.start, first.result
        here, there = (context.signals.losses(load(), members).mean() for load in models)
        points.append(first.result if abs(here - there) < _MOST_CHANGE_IN_LOSS * here else None)
    return points


def without_decay(start: Weights, load: Loader) -> Loader:
    """The loader of the model that `load` gives, as if weight decay had not shrunk it.

    Decay adds a multiple of the starting weights. That hides nothing, since the attacker knows
    them, but left in, it fills the quiet directions on which whitening relies.
    """
    end = load()
    # Frozen tensors do not decay, though averaging may round them.
    floats = (name for name, each in start.items() if each.is_floating_point())
    moved = [n for n in floats if not torch.allclose(_some(start[n]), _some(end[n]), 1e-6, 0)]
    # Matrices only: BatchNorm's statistics do not decay, and move far more than weights.
    if not (names := [name for name in moved if start[name].ndim > 1]):
        return load
    before, after = (torch.cat([_some(model[name]) for name in names]) for model in (start, end))
    change = before - after
    # The records move most weights little, and either way, so the median sees only the decay.
    shrinkage = float((change / before)[before != 0].nanmedian())
    if not shrinkage * before.norm() > _LEAST_DECAY * change.norm():
        return load
    return lambda: {n: w + shrinkage * start[n] if n in moved else w for n, w in load().items()}


def _some(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[::_DECAY_STRIDE]
