"""The genetic search of ti-ga: four crossovers, five mutations, and selection."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from . import TiGaOptions

Genes = NDArray[np.float32]

_CUTS = 4
_SEVERAL = 1 / 16
_LONGEST_RANGE = 1 / 8


def one_point(first: Genes, second: Genes, rng: Generator) -> Genes:
    return np.where(np.arange(len(first)) < rng.integers(1, len(first)), first, second)


def multi_point(first: Genes, second: Genes, rng: Generator) -> Genes:
    cuts = np.sort(rng.choice(np.arange(1, len(first)), _CUTS, replace=False))
    cuts_passed = np.searchsorted(cuts, np.arange(len(first)), side="right")
    return np.where(cuts_passed % 2 == 0, first, second)


def uniform(first: Genes, second: Genes, rng: Generator) -> Genes:
    return np.where(rng.random(len(first)) < 0.5, first, second)


def arithmetic(first: Genes, second: Genes, rng: Generator) -> Genes:
    return first + np.float32(rng.random()) * (second - first)


def one_random(genes: Genes, rng: Generator) -> None:
    genes[rng.integers(len(genes))] = rng.normal(genes.mean(), genes.std())


def multi_random(genes: Genes, rng: Generator) -> None:
    places = rng.choice(len(genes), max(2, int(_SEVERAL * len(genes))), replace=False)
    genes[places] = rng.normal(genes.mean(), genes.std(), len(places))


def swap(genes: Genes, rng: Generator) -> None:
    places = rng.choice(len(genes), 2, replace=False)
    genes[places] = genes[places[::-1]]


def scramble(genes: Genes, rng: Generator) -> None:
    rng.shuffle(genes[_a_range(len(genes), rng)])


def reverse(genes: Genes, rng: Generator) -> None:
    places = _a_range(len(genes), rng)
    genes[places] = genes[places][::-1]


CROSSOVERS = (one_point, multi_point, uniform, arithmetic)
MUTATIONS = (one_random, multi_random, swap, scramble, reverse)


class Search:
    """Alternate `select` and `breed`. The caller measures fitness, for many at once."""

    def __init__(self, options: TiGaOptions, rng: Generator) -> None:
        self._options, self._rng = options, rng
        self._parents: list[tuple[float, Genes]] = []

    @property
    def best(self) -> Genes:
        return self._parents[0][1]

    def select(self, candidates: Genes, fitness: list[float]) -> None:
        paper = self._options.setting == "paper"
        pool = [*([] if paper else self._parents), *zip(fitness, candidates, strict=True)]
        pool.sort(key=lambda entry: -entry[0])
        self._parents = pool[: 1 if paper else self._options.parents]

    def breed(self) -> Genes:
        options, rng = self._options, self._rng
        parents = [genes for _, genes in self._parents]
        mutated = rng.permutation(options.candidates) < options.mutation * options.candidates
        children = []
        for chosen in mutated:
            first, second = rng.choice(len(parents), 2, replace=len(parents) == 1)
            child = CROSSOVERS[rng.integers(len(CROSSOVERS))](parents[first], parents[second], rng)
            # A copy of a parent would cost a round of generation and tell nothing new.
            is_copy = any(np.array_equal(child, parent) for parent in parents)
            if chosen or (is_copy and options.setting != "paper"):
                MUTATIONS[rng.integers(len(MUTATIONS))](child, rng)
            children.append(child)
        return np.stack(children)


def _a_range(length: int, rng: Generator) -> slice:
    size = int(rng.integers(2, max(2, int(_LONGEST_RANGE * length)) + 1))
    start = int(rng.integers(length - size + 1))
    return slice(start, start + size)
