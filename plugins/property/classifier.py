"""The batch property classifier (Melis et al., arXiv 1805.04049, algorithm 3).

1. In each round, the attacker plays the others with its own records, once with the property in one
   of the batches and once without, and notes what it would have seen.
2. It fits a classifier to those examples, and applies it to what it did see.

On pictures and numbers that is a random forest on the pooled sizes of the change. On text it is a
logistic regression on the set of words, whose weights name the telling ones.

Departures: the attacker's examples go through the run's defences too. Once a model fits, the few
records that it gets wrong make up nearly all of a gradient, and pooled sizes show only those. So
the forest's answer is averaged with a regression's on each dense layer's whitened change, and the
odds from a probe for the property are multiplied in.
"""

import math
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import normalize

from cia_cli.plugin import Ints, NotApplicableError, Observation, PropertyContext, PropertyEvidence

from . import ClassifierOptions
from .probe import Probe, log_odds, probes
from .rows import move_ratios, used_rows
from .words import as_matrix

_LARGEST_UNPOOLED = 2**14
_WHITENED_WIDTHS = range(16, 1025)
_DAMPING, _TINY, _STRONG_PENALTY = 1e-5, 1e-30, 3e-3
_FEW, _DOUBT, _LIMIT = 3, 1e-3, 3
_DRAWS, _DOUBT_OF_A_WORD = 200, 0.02


def observer(context: PropertyContext, options: ClassifierOptions) -> "_Changes | _Words":
    if options.features == "words" and context.embedding is None:
        raise NotApplicableError(
            "The model has no embedding to read words from.", "Set features to gradients."
        )
    table = None if options.features == "gradients" else context.embedding
    return _Words(context, options, table) if table else _Changes(context, options)


def _examples(context: PropertyContext, seen: Observation, pairs: int) -> Iterator[Observation]:
    """What it would have seen of its own records, by turns without the property and with it."""
    for _ in range(pairs):
        batches = (context.draw(with_property=False) for _ in range(seen.others - 1))
        honest = [context.update(seen.model, batch) for batch in batches]
        for with_property in (False, True):
            target = context.update(seen.model, context.draw(with_property))
            yield context.combine(seen.model, [target, *honest])


class _Changes:
    """A property of pictures or numbers."""

    def __init__(self, context: PropertyContext, options: ClassifierOptions) -> None:
        self._context, self._options = context, options
        # Each classifier's vectors lie end to end, since thousands of small arrays among large
        # brief ones pin gigabytes. The key says whether the records were the attacker's own.
        self._features: dict[bool, dict[int, array[Any]]] = {True: {}, False: {}}
        self._shares: dict[bool, list[list[float]]] = {True: [], False: []}
        self._size = len(context.draw(with_property=False)) if options.whiten else 0
        self._others: list[int] = []
        self._probes: list[Probe] = []

    def observe(self, observation: Observation) -> None:
        if self._options.whiten:
            self._probes = probes(self._context, observation, self._size * observation.others)
        self._note(observation, own=False)
        # Among many the probe does the work, and it needs few examples.
        skipped = self._probes and len(self._others) % math.ceil(observation.others / _FEW)
        self._others.append(observation.others)
        for each in _examples(self._context, observation, 0 if skipped else self._options.examples):
            self._note(each, own=True)

    def conclude(self) -> PropertyEvidence:
        examples, seen = self._matrices(own=True), self._matrices(own=False)
        has_property = np.arange(len(examples[0])) % 2
        seed = self._context.seed("forest")
        forest = RandomForestClassifier(self._options.trees, random_state=seed)
        regression = LogisticRegression(C=_STRONG_PENALTY, max_iter=1000)
        linear = make_pipeline(StandardScaler(), regression)
        answers = [
            model.fit(known, has_property).predict_proba(unknown)[:, 1]
            for model, known, unknown in zip((forest, linear), examples, seen, strict=False)
        ]
        scores = np.mean(answers, axis=0)
        if self._probes:
            odds = log_odds(np.array(self._shares[False]), np.array(self._shares[True]))
            # Among many, the classifiers learn the attacker's own records more than the property.
            learnt = logit(scores.clip(_DOUBT, 1 - _DOUBT)) / np.mean(self._others)
            scores = expit(learnt + _LIMIT * np.arcsinh(odds / _LIMIT))
        return PropertyEvidence(scores)

    def _matrices(self, own: bool) -> list[np.ndarray]:
        rows = len(self._shares[own])
        return [np.array(values).reshape(rows, -1) for values in self._features[own].values()]

    def _note(self, observation: Observation, own: bool) -> None:
        changes = [observation.change(name) for name in self._context.tensors]
        features = [_unit(torch.cat([_pooled(each) for each in changes]))]
        dense = [each for each in changes if each.ndim == 2 and len(each) in _WHITENED_WIDTHS]
        if dense and self._options.whiten:
            features.append(torch.cat([_unit(_whitened(each)) for each in dense]))
        for place, vector in enumerate(each.numpy() for each in features):
            stored = self._features[own].setdefault(place, array(vector.dtype.char))
            stored.frombytes(vector.tobytes())
        self._shares[own].append([x for p in self._probes for x in p.shares(observation, own)])


def _unit(values: torch.Tensor) -> torch.Tensor:
    return normalize(values.flatten(), dim=0, eps=_TINY).view_as(values)


def _whitened(change: torch.Tensor) -> torch.Tensor:
    """How much of each input lies in the span of the rows, which is that of the batch's inputs."""
    change = _unit(change)
    gram = (change @ change.T).double() + _DAMPING * torch.eye(len(change))
    lower = torch.linalg.cholesky_ex(gram).L.float()
    basis: torch.Tensor = torch.linalg.solve_triangular(lower, change, upper=False)
    return basis.square().sum(dim=0).sqrt()


def _pooled(change: torch.Tensor) -> torch.Tensor:
    """The largest size in each kernel, and along the longer axis of a large layer."""
    sizes = change.abs()
    if sizes.ndim > 2:
        sizes = sizes.flatten(2).amax(dim=2)
    if sizes.ndim == 2 and sizes.numel() > _LARGEST_UNPOOLED:
        sizes = sizes.amax(dim=int(sizes.shape[1] >= sizes.shape[0]))
    return sizes.flatten()


class _Words:
    """A property of text, from the words that moved.

    A regression on the set of words. Under noise, naive Bayes on the likelihoods of the rows.
    """

    def __init__(self, context: PropertyContext, options: ClassifierOptions, table: str) -> None:
        self._context, self._options, self._table, self._vocabulary = context, options, table, 0
        self._seen: list[Ints] = []
        self._examples: list[Ints] = []
        self._log_odds: list[float] = []

    def observe(self, observation: Observation) -> None:
        self._vocabulary = len(observation.model[self._table])
        rows, noise = used_rows(observation, self._table)
        self._seen.append(rows)
        if noise:
            moves = move_ratios(self._context, observation, self._context.own_data, noise)
            unused = (1 - self._rates) * (1 - self._rates[0]) ** (observation.others - 1)
            without, having = np.log(unused + (1 - unused) * moves.mean(axis=1) + 1e-30).sum(axis=1)
            self._log_odds.append(having - without)
        for each in _examples(self._context, observation, self._options.examples):
            self._examples.append(used_rows(each, self._table)[0])

    def conclude(self) -> PropertyEvidence:
        if len(self._log_odds) == len(self._seen):
            without, having = self._rates
            weights = having * np.log(having / without)
            # Words go together, which naive Bayes does not know.
            return PropertyEvidence(expit(np.arcsinh(self._log_odds)), weights)
        known, unknown = (as_matrix(s, self._vocabulary) for s in (self._examples, self._seen))
        regression = LogisticRegression(max_iter=1000).fit(known, np.arange(known.shape[0]) % 2)
        return PropertyEvidence(regression.predict_proba(unknown)[:, 1], regression.coef_[0])

    @cached_property
    def _rates(self) -> np.ndarray:
        """How often each word is in a batch without the property, and in one with it."""
        draws = ([self._context.draw(side) for _ in range(_DRAWS)] for side in (False, True))
        sets = ([np.unique(batch.inputs.numpy()) for batch in some] for some in draws)
        rates = np.stack([as_matrix(each, self._vocabulary).mean(axis=0) for each in sets])
        # A word that few of its texts have may be on one side by chance.
        return np.asarray((rates + _DOUBT_OF_A_WORD) / (1 + 2 * _DOUBT_OF_A_WORD))
