import math

import numpy as np
import pytest
from scipy import stats

from cia_cli.stats.strength import (
    chance_of_top_ranks,
    empirical_epsilon,
    roc,
    strength,
    telling_threshold,
)


def flagged(count, size):
    return np.arange(size) < count


def test_epsilon_uses_the_cautious_ends_of_both_intervals():
    tpr, fpr = (stats.binomtest(count, 1000).proportion_ci() for count in (400, 10))
    expected = math.log((tpr.low - 0.01) / fpr.high)
    assert empirical_epsilon(flagged(400, 1000), flagged(10, 1000), 0.01) == pytest.approx(expected)


@pytest.mark.parametrize("members", [0, 5, 12])
def test_epsilon_is_zero_where_nothing_is_shown(members):
    assert empirical_epsilon(flagged(members, 1000), flagged(10, 1000), 1e-5) == 0


def test_epsilon_comes_close_to_that_of_a_laplace_mechanism_and_rarely_passes_it():
    rng, estimates = np.random.default_rng(0), []
    for _ in range(40):
        known, members = rng.laplace(1, 1, size=(2, 2000))
        calibration, others = rng.laplace(0, 1, size=(2, 2000))
        at = telling_threshold(known, calibration, 0)
        estimates.append(empirical_epsilon(members > at, others > at, 0))
    assert np.median(estimates) > 0.8
    assert np.mean(np.array(estimates) > 1) <= 0.05


def test_strength_prefers_certainty_about_some_to_a_hunch_about_all():
    others = np.linspace(0, 1, 1000)
    certain, hunch = np.repeat([2, 0.5], [300, 700]), np.full(1000, 0.7)
    assert strength(certain, others) > strength(hunch, others) > strength(others, others)
    assert strength(certain, others[:0]) is None


def test_many_scores_that_share_few_others_stand_out_no_more_often_than_it_says(monkeypatch):
    monkeypatch.setattr("cia_cli.stats.strength._PERMUTATIONS", 99)
    rng = np.random.default_rng(0)
    chances = [chance_of_top_ranks(rng.normal(size=300), rng.normal(size=30)) for _ in range(100)]
    assert sum(chance <= 0.05 for chance in chances) <= 10
    assert chance_of_top_ranks(rng.normal(1.5, size=20), rng.normal(size=255)) == 0.01
    assert chance_of_top_ranks(np.zeros(5), np.zeros(50)) == 1


def test_roc_points_lie_on_the_curve_even_with_ties():
    rng = np.random.default_rng(0)
    member = np.arange(3000) < 1000
    scores = (rng.normal(size=3000) + member).round(1)
    curve = {((scores[~member] >= at).mean(), (scores[member] >= at).mean()) for at in [*scores, 9]}
    points = roc(scores, member)
    assert set(points) <= curve
    assert points[0][0] <= 1 / 2000
    assert points[-1] == (1, 1)
