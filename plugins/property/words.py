"""Membership from the embedding (Melis et al., arXiv 1805.04049).

1. In each round, read the set of words whose rows the others moved.
2. Flag a text if its words are a subset of one round's set.

Departure: the paper gives only that decision, which here is a score above 0. The score is how
unlikely it is that those words meet by chance, so that a false-positive rate can be set. A text
that is no subset scores minus the share of it that its best round lacks. Under noise no set is
sure, and the score is the log-likelihood ratio that in some round all its words made one move.
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from cia_cli.plugin import Floats, Ints, Observation, ObserverContext, Options, Records

from .rows import move_ratios, used_rows

_ROUNDS_AT_ONCE = 256
_LEAST_PADDED = 0.002
_SUREST, _TINY = 0.999, 1e-6


class WordSets:
    def __init__(self, context: ObserverContext, candidates: Records, options: Options) -> None:
        assert context.embedding is not None
        self._name = context.embedding
        self._padding, own = context.padding, context.own_records
        self._tokens, self._own = (r.inputs.reshape(len(r), -1).numpy() for r in (candidates, own))
        self._sets: list[Ints] = []
        self._vocabulary = 0
        self._context, self._noisy, self._evidence = context, 0, np.full(len(candidates), -np.inf)

    def observe(self, observation: Observation) -> None:
        self._vocabulary = len(observation.model[self._name])
        rows, noise = used_rows(observation, self._name)
        self._sets.append(rows)
        if noise:
            self._noisy += 1
            self._evidence = np.logaddexp(self._evidence, self._through_noise(observation, noise))

    def conclude(self) -> Floats:
        if 2 * self._noisy > len(self._sets):
            return np.asarray(self._evidence - np.log(self._noisy))
        sets = as_matrix(self._sets, self._vocabulary)
        rarity = -np.log((sets.sum(axis=0) + 0.5) / (len(self._sets) + 1))
        # Padding is no word. It is what repeats most in the attacker's texts, and seldom moves.
        if self._padding is not None:
            rarity[self._padding] = 0
        repeated = self._own[:, 1:][self._own[:, 1:] == self._own[:, :-1]]
        repeats = np.bincount(repeated, minlength=self._vocabulary) * (rarity > np.log(2))
        if self._padding is None and repeats.max() > len(self._own) * _LEAST_PADDED:
            rarity[repeats.argmax()] = 0
        weighted = sparse.csr_array(self._texts * rarity)
        whole, lacking = weighted.sum(axis=1), np.full(len(self._tokens), np.inf)
        for first in range(0, len(self._sets), _ROUNDS_AT_ONCE):
            absent = 1 - sets[first : first + _ROUNDS_AT_ONCE].toarray()
            lacking = np.minimum(lacking, (weighted @ absent.T).min(axis=1))
        return np.asarray(np.where(lacking == 0, whole, -lacking / np.maximum(whole, 1e-12)))

    def _through_noise(self, observation: Observation, noise: float) -> Floats:
        moves = move_ratios(self._context, observation, self._context.own_records, noise)
        # Another text may have the word as well, and then its row says nothing of this one.
        texts = observation.others * self._context.recipe.options.batch_size
        anyway = np.minimum(1 - (1 - self._frequency) ** texts, _SUREST)[:, None]
        other = anyway * moves.mean(axis=1, keepdims=True)
        by_word = np.log(((1 - anyway) * moves + other + _TINY) / (1 - anyway + other))
        if self._padding is not None:
            by_word[self._padding] = 0
        return np.asarray(logsumexp(self._texts @ by_word, axis=1, b=1 / by_word.shape[1]))

    @cached_property
    def _texts(self) -> sparse.csr_array:
        return as_matrix([np.unique(row) for row in self._tokens], self._vocabulary)

    @cached_property
    def _frequency(self) -> Floats:
        """The share of the attacker's texts that have each word."""
        counts = as_matrix([np.unique(row) for row in self._own], self._vocabulary).sum(axis=0)
        return np.asarray((counts + 0.3) / (len(self._own) + 1))


def as_matrix(sets: list[Ints], width: int) -> sparse.csr_array:
    """A row of ones and zeros for each set."""
    starts = np.cumsum([0, *map(len, sets)]).astype(np.int32)
    columns = np.concatenate(sets).astype(np.int32)
    return sparse.csr_array((np.ones(starts[-1]), columns, starts), shape=(len(sets), width))
