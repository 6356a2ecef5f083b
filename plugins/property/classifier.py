"""The batch property classifier (Melis et al., arXiv 1805.04049, algorithm 3).

1. In each round, the attacker plays the others with its own records, once with the property in one
   of the batches and once without, and notes what it would have seen.
2. It fits a classifier to those examples, and applies it to what it did see.

On pictures and numbers that is a random forest on the pooled sizes of the change. On text it is a
logistic regression on the set of words, whose weights name the telling ones.

Departures: the attacker's examples go through the run's defences too. And the forest also gets each
dense layer's change whitened. Once a model fits, the few records that it gets wrong make up nearly
all of a gradient, and pooled sizes show only those. Whitening gives every record an equal say.
"""

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

from cia_cli.plugin import NotApplicableError, Observation, PropertyContext, PropertyEvidence

from . import ClassifierOptions
from .rows import used_rows
from .words import as_matrix

_LARGEST_UNPOOLED = 2**14
_WHITENED_WIDTHS = range(16, 1025)
_DAMPING, _TINY = 1e-5, 1e-30


class BatchClassifier:
    def __init__(self, context: PropertyContext, options: ClassifierOptions) -> None:
        if options.features == "words" and context.embedding is None:
            raise NotApplicableError(
                "The model has no embedding to read words from.", "Set features to gradients."
            )
        self._context, self._options = context, options
        self._table = None if options.features == "gradients" else context.embedding
        self._vocabulary = 0
        self._examples: list[np.ndarray] = []
        self._seen: list[np.ndarray] = []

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
        has_property = np.arange(len(self._examples)) % 2
        if self._table is None:
            forest = RandomForestClassifier(
                self._options.trees, random_state=self._context.seed("forest"), n_jobs=-1
            )
            forest.fit(np.stack(self._examples), has_property).set_params(n_jobs=1)
            return PropertyEvidence(forest.predict_proba(np.stack(self._seen))[:, 1])
        examples, seen = (
            as_matrix(each, self._vocabulary) for each in (self._examples, self._seen)
        )
        regression = LogisticRegression(max_iter=1000).fit(examples, has_property)
        return PropertyEvidence(regression.predict_proba(seen)[:, 1], regression.coef_[0])

    def _features(self, observation: Observation) -> np.ndarray:
        if self._table:
            self._vocabulary = len(observation.model[self._table])
            return used_rows(observation, self._table)
        changes = [observation.change(name) for name in self._context.tensors]
        dense = [each for each in changes if each.ndim == 2 and len(each) in _WHITENED_WIDTHS]
        parts = [torch.cat([_pooled(each) for each in changes])]
        parts += map(_whitened, dense if self._options.whiten else ())
        return torch.cat([normalize(part, dim=0, eps=_TINY) for part in parts]).numpy()


def _whitened(change: torch.Tensor) -> torch.Tensor:
    """How much of each input lies in the span of the rows, which is that of the batch's inputs."""
    change = normalize(change.flatten(), dim=0, eps=_TINY).view_as(change)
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
