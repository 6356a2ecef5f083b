import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.t2i_search import best_fitness
from cia_plugins.t2i import TiGaOptions, genetic

seeds = st.integers(0, 2**32)
FIRST, SECOND = np.arange(64, dtype=np.float32), np.arange(64, dtype=np.float32) + 100


def switches(crossover, seed):
    """How often the child changes from one parent to the other."""
    child = crossover(FIRST, SECOND, np.random.default_rng(seed))
    assert np.all((child == FIRST) | (child == SECOND))
    return np.count_nonzero(np.diff(child == FIRST))


def mutated(mutation, seed):
    genes = FIRST.copy()
    mutation(genes, np.random.default_rng(seed))
    return genes, np.flatnonzero(genes != FIRST)


@given(seeds)
def test_each_crossover_is_what_its_name_says(seed):
    assert switches(genetic.one_point, seed) == 1
    assert switches(genetic.multi_point, seed) == 4
    assert switches(genetic.uniform, seed) > 12
    weights = (genetic.arithmetic(FIRST, SECOND, np.random.default_rng(seed)) - FIRST) / 100
    assert 0 < weights[0] < 1
    assert weights == pytest.approx(weights[0], abs=1e-5)


@given(seeds)
def test_each_mutation_is_what_its_name_says(seed):
    assert len(mutated(genetic.one_random, seed)[1]) == 1
    assert len(mutated(genetic.multi_random, seed)[1]) == 4
    genes, changed = mutated(genetic.swap, seed)
    assert len(changed) == 2
    assert genes[changed].tolist() == changed[::-1].tolist()
    genes, changed = mutated(genetic.reverse, seed)
    assert genes[changed[0] : changed[-1] + 1].tolist() == [*range(changed[-1], changed[0] - 1, -1)]
    genes, changed = mutated(genetic.scramble, seed)
    assert sorted(genes) == FIRST.tolist()
    assert len(changed) == 0 or np.ptp(changed) < 8


def test_scramble_does_move_genes():
    assert np.mean([len(mutated(genetic.scramble, seed)[1]) for seed in range(20)]) > 2


def test_the_best_so_far_is_kept_except_in_the_papers_setting():
    for setting, kept in (("elitist", FIRST), ("paper", SECOND)):
        search = genetic.Search(TiGaOptions(setting=setting), np.random.default_rng(0))
        search.select(FIRST[None], [0.9])
        search.select(np.stack([SECOND, -SECOND]), [0.5, 0.1])
        assert np.array_equal(search.best, kept)


@pytest.mark.parametrize(("share", "changed"), [(0, 0), (0.25, 2), (1, 8)])
def test_in_the_papers_setting_only_mutation_changes_anything(share, changed):
    options = TiGaOptions(setting="paper", candidates=8, mutation=share)
    search = genetic.Search(options, np.random.default_rng(1))
    search.select(np.stack([FIRST, SECOND]), [1, 0])
    assert (search.breed() != FIRST).any(axis=1).sum() == changed


def test_children_of_two_parents_take_after_both():
    search = genetic.Search(TiGaOptions(candidates=20, mutation=0), np.random.default_rng(0))
    search.select(np.stack([FIRST, SECOND, -SECOND]), [3, 2, 1])
    share_of_second = (search.breed() - FIRST).mean(axis=1) / 100
    assert np.all((share_of_second > 0) & (share_of_second < 1))


@pytest.mark.parametrize("rival", ["random draws", "random mutations"])
def test_the_search_beats_random_search_at_equal_evaluations(rival):
    wins = [best_fitness("elitist", seed) > best_fitness(rival, seed) for seed in range(10)]
    assert all(wins)
