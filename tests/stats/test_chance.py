from itertools import combinations

import numpy as np
import pytest

from cia_cli.stats.chance import _of_top, chance_of


def test_the_count_at_the_top_has_the_chance_that_all_permutations_give():
    strata, top = np.repeat([0, 1], 6), np.isin(np.arange(12), [0, 1, 2, 6, 7])
    member = np.isin(np.arange(12), [0, 1, 5, 6, 11])
    ways = [[*a, *b] for a in combinations(range(6), 3) for b in combinations(range(6, 12), 2)]
    expected = np.mean([top[way].sum() >= (top & member).sum() for way in ways])
    assert _of_top(top, member, strata) == pytest.approx(expected)


def chances(gain):
    """People of ten like rows. The second stratum is easier, and has most of the members."""
    rng, person = np.random.default_rng(0), np.repeat(np.arange(400), 10)
    for _ in range(100):
        stratum = rng.integers(2, size=400)
        member = rng.random(400) < np.where(stratum, 0.8, 0.2)
        own = rng.normal(size=400) + 2 * stratum + gain * member
        scores = own[person] + 0.2 * rng.normal(size=len(person))
        yield chance_of(scores, member[person], person, stratum[person])


def test_like_rows_and_easy_strata_raise_no_more_alarms_than_the_level():
    assert sum(chance <= 0.05 for chance in chances(gain=0)) <= 8


def test_a_shift_is_found():
    assert np.median(list(chances(gain=0.6))) < 0.001


def test_a_leak_in_a_few_records_is_found_where_the_mean_rank_shows_nothing():
    rng = np.random.default_rng(0)
    member, rows = rng.random(4000) < 0.5, np.arange(4000)
    scores = rng.normal(size=4000) + 9 * (member & (rows < 40))
    assert chance_of(scores, member, rows, 0 * rows) < 0.001
