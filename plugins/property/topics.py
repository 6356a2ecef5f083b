"""A property of text, from the words that moved. Its weights name the telling ones."""

from functools import cached_property

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from cia_cli.plugin import Floats, Ints, Observation, PropertyContext, PropertyEvidence

from .rows import move_ratios, used_rows
from .words import as_matrix

_DRAWS, _DOUBT = 200, 0.02


class WordEvidence:
    """A regression on the set of words. Under noise, naive Bayes on the likelihoods of the rows."""

    def __init__(self, context: PropertyContext, table: str) -> None:
        self._context, self._table, self._vocabulary = context, table, 0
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

    def learn(self, example: Observation) -> None:
        self._examples.append(used_rows(example, self._table)[0])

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
    def _rates(self) -> Floats:
        """How often each word is in a batch without the property, and in one with it."""
        draws = ([self._context.draw(side) for _ in range(_DRAWS)] for side in (False, True))
        sets = ([np.unique(batch.inputs.numpy()) for batch in some] for some in draws)
        rates = np.stack([as_matrix(each, self._vocabulary).mean(axis=0) for each in sets])
        # A word that few of its texts have may be on one side by chance.
        return np.asarray((rates + _DOUBT) / (1 + 2 * _DOUBT))
