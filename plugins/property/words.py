"""Membership from the embedding (Melis et al., arXiv 1805.04049).

1. In each round, read the set of words whose rows the others moved.
2. Flag a text if its words are a subset of one round's set.

Departure: the paper gives only that decision, which here is a score above 0. The score is how
unlikely it is that those words meet by chance, so that a false-positive rate can be set. A text
that is no subset scores minus the share of it that its best round lacks.
"""

import numpy as np
from scipy import sparse

from cia_cli.plugin import Floats, Ints, Observation, ObserverContext, Options, Records

from .rows import used_rows

_ROUNDS_AT_ONCE = 256
_LEAST_PADDED = 0.002


class WordSets:
    def __init__(self, context: ObserverContext, candidates: Records, options: Options) -> None:
        assert context.embedding is not None
        self._name = context.embedding
        self._tokens = candidates.inputs.flatten(1).numpy()
        self._padding, self._own = context.padding, context.own_records.inputs.flatten(1).numpy()
        self._sets: list[Ints] = []
        self._vocabulary = 0

    def observe(self, observation: Observation) -> None:
        self._vocabulary = len(observation.model[self._name])
        self._sets.append(used_rows(observation, self._name))

    def conclude(self) -> Floats:
        sets = as_matrix(self._sets, self._vocabulary)
        rarity = -np.log((sets.sum(axis=0) + 0.5) / (len(self._sets) + 1))
        texts = as_matrix([np.unique(row) for row in self._tokens], self._vocabulary)
        # Padding is no word. It is what repeats most in the attacker's texts, and seldom moves.
        if self._padding is not None:
            rarity[self._padding] = 0
        repeated = self._own[:, 1:][self._own[:, 1:] == self._own[:, :-1]]
        repeats = np.bincount(repeated, minlength=self._vocabulary) * (rarity > np.log(2))
        if self._padding is None and repeats.max() > len(self._own) * _LEAST_PADDED:
            rarity[repeats.argmax()] = 0
        weighted = sparse.csr_array(texts * rarity)
        whole, lacking = weighted.sum(axis=1), np.full(len(self._tokens), np.inf)
        for first in range(0, len(self._sets), _ROUNDS_AT_ONCE):
            absent = 1 - sets[first : first + _ROUNDS_AT_ONCE].toarray()
            lacking = np.minimum(lacking, (weighted @ absent.T).min(axis=1))
        return np.asarray(np.where(lacking == 0, whole, -lacking / np.maximum(whole, 1e-12)))


def as_matrix(sets: list[Ints], width: int) -> sparse.csr_array:
    """A row of ones and zeros for each set."""
    starts = np.cumsum([0, *map(len, sets)]).astype(np.int32)
    columns = np.concatenate(sets).astype(np.int32)
    return sparse.csr_array((np.ones(starts[-1]), columns, starts), shape=(len(sets), width))
