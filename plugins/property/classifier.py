"""The batch property classifier (Melis et al., arXiv 1805.04049, algorithm 3).

1. In each round, the attacker plays the others with its own records, once with the property in one
   of the batches and once without, and notes what it would have seen.
2. It fits a classifier to those examples, and applies it to what it did see.

On pictures and numbers that is a random forest on the pooled sizes of the change. On text it is a
logistic regression on the set of words, whose weights name the telling ones.

Departures: the attacker's examples go through the run's defences too. And the forest's answer is
averaged with a regression's on each dense layer's change, whitened. Once a model fits, the few
records that it gets wrong make up nearly all of a gradient, and pooled sizes show only those.
Whitening gives every record an equal say, and a regression adds up many faint signs.
"""

from array import array
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import normalize

from cia_cli.plugin import NotApplicableError, Observation, PropertyContext, PropertyEvidence

from . import ClassifierOptions
from .rows import used_rows
from .words import as_matrix

_LARGEST_UNPOOLED = 2**14
_WHITENED_WIDTHS = range(16, 1025)
_DAMPING, _TINY, _STRONG_PENALTY = 1e-5, 1e-30, 3e-3


class _Store:
    """Vectors end to end. Thousands of small arrays among large brief ones pin gigabytes."""

    def __init__(self) -> None:
        self._values: dict[int, array[Any]] = {}
        self._lengths: dict[int, list[int]] = defaultdict(list)

    def append(self, vectors: list[np.ndarray]) -> None:
        for place, vector in enumerate(vectors):
            self._values.setdefault(place, array(vector.dtype.char)).frombytes(vector.tobytes())
            self._lengths[place].append(len(vector))

    def by_classifier(self) -> list[list[np.ndarray]]:
        ends = {place: np.cumsum(lengths)[:-1] for place, lengths in self._lengths.items()}
        return [np.split(np.array(values), ends[place]) for place, values in self._values.items()]


class BatchClassifier:
    def __init__(self, context: PropertyContext, options: ClassifierOptions) -> None:
        if options.features == "words" and context.embedding is None:
            raise NotApplicableError(
                "The model has no embedding to read words from.", "Set features to gradients."
            )
        self._context, self._options = context, options
        self._table = None if options.features == "gradients" else context.embedding
        self._vocabulary = 0
        self._examples, self._seen = _Store(), _Store()

    def observe(self, observation: Observation) -> None:
        context, model = self._context, observation.model
        self._seen.append(self._features(observation))
        for _ in range(self._options.examples):
            batches = (context.draw(with_property=False) for _ in range(observation.others - 1))
            honest = [context.update(model, batch) for batch in batches]
            for with_property in (False, True):
                target = context.update(model, context.draw(with_property))
                self._examples.append(self._features(context.combine(model, [target, *honest])))

    def conclude(self) -> PropertyEvidence:
        examples, seen = self._examples.by_classifier(), self._seen.by_classifier()
        has_property = np.arange(len(examples[0])) % 2
        if self._table:
            words = (as_matrix(each[0], self._vocabulary) for each in (examples, seen))
            regression = LogisticRegression(max_iter=1000).fit(next(words), has_property)
            return PropertyEvidence(
                regression.predict_proba(next(words))[:, 1], regression.coef_[0]
            )
        forest = RandomForestClassifier(
            self._options.trees, random_state=self._context.seed("forest")
        )
        linear = make_pipeline(
            StandardScaler(), LogisticRegression(C=_STRONG_PENALTY, max_iter=1000)
        )
        answers = [
            model.fit(np.stack(known), has_property).predict_proba(np.stack(unknown))[:, 1]
            for model, known, unknown in zip((forest, linear), examples, seen, strict=False)
        ]
        return PropertyEvidence(np.mean(answers, axis=0))

    def _features(self, observation: Observation) -> list[np.ndarray]:
        """One vector for each classifier."""
        if self._table:
            self._vocabulary = len(observation.model[self._table])
            return [used_rows(observation, self._table)]
        changes = [observation.change(name) for name in self._context.tensors]
        features = [_unit(torch.cat([_pooled(each) for each in changes]))]
        dense = [each for each in changes if each.ndim == 2 and len(each) in _WHITENED_WIDTHS]
        if dense and self._options.whiten:
            features.append(torch.cat([_unit(_whitened(each)) for each in dense]))
        return [each.numpy() for each in features]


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
