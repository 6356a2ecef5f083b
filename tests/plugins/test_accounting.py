"""The accountant and the cap on the TPR, against Google's accountant and the closed form."""

import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy import stats

from cia_cli.stats.caps import Curve, largest_group, tpr_cap
from cia_plugins.defences import accounting
from cia_plugins.defences.accounting import noise_for, spent

DELTA = 1e-5


def googles(noise, rate, steps, interval=1e-3):
    one = pld.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=interval
    )
    return one.self_compose(steps)


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(1, 1 / 3, 180), (3, 1 / 20, 200), (8, 1 / 8, 48), (8, 1, 24)]
)
def test_epsilon_and_cap_are_googles_or_a_little_above(epsilon, rate, steps):
    noise = noise_for(epsilon, rate, steps, DELTA)
    ours, theirs = spent(noise, rate, steps, DELTA), googles(noise, rate, steps)
    assert 0.97 * epsilon <= theirs.get_epsilon_for_delta(DELTA) <= ours.epsilon <= epsilon
    grid = np.linspace(0, 4.6, 231)
    cap = (np.exp(grid) * 0.01 + theirs.get_delta_for_epsilon(grid)).min()
    assert cap <= tpr_cap([ours.curve]) <= 1.015 * cap


@pytest.mark.parametrize(("mu", "rows"), [(0.27, 1), (0.27, 5), (1, 1), (1, 3), (5, 1)])
def test_the_cap_of_one_gaussian_is_the_closed_form_also_for_a_group(mu, rows):
    exact = stats.norm.cdf(stats.norm.ppf(0.01) + rows * mu)
    assert exact <= tpr_cap([spent(1 / mu, 1, 1, DELTA).curve], rows) <= 1.03 * exact


def test_a_pair_caps_by_itself_and_the_weakest_curve_counts():
    one, two = Curve.of_pair(1, DELTA), Curve.of_pair(2, DELTA)
    assert tpr_cap([one]) == pytest.approx(math.e * 0.01 + DELTA)
    assert tpr_cap([one], rows=2) == pytest.approx(math.e**2 * 0.01 + (1 + math.e) * DELTA)
    assert tpr_cap([one, two]) == tpr_cap([two])
    assert tpr_cap([Curve.of_pair(1e6, DELTA)]) == 1


def test_only_members_count_towards_the_largest_group():
    groups, member = np.array(list("aaabbc")), np.array([0, 0, 0, 1, 1, 1, 1], dtype=bool)
    assert (largest_group(groups, member), largest_group(np.arange(len(member)), member)) == (2, 1)


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps", "delta"),
    [(0.05, 1, 12, DELTA), (300, 1, 12, DELTA), (900, 1 / 2, 4, DELTA), (2, 1 / 4, 40, 1e-14)],
)
def test_the_ends_of_the_range_are_met_and_never_passed(epsilon, rate, steps, delta):
    found = spent(noise_for(epsilon, rate, steps, delta), rate, steps, delta).epsilon
    assert 0.95 * epsilon <= found <= epsilon


def test_a_grid_that_is_held_small_gives_a_looser_bound_and_no_false_one(monkeypatch):
    fine = spent(1, 1 / 50, 500, DELTA)
    monkeypatch.setattr(accounting, "_MOST_POINTS", 2**13)
    monkeypatch.setattr(accounting, "_LEAST_POINTS", 2**13)
    coarse = spent.__wrapped__(1, 1 / 50, 500, DELTA)
    assert fine.epsilon < coarse.epsilon < 1.15 * fine.epsilon
    assert tpr_cap([fine.curve]) < tpr_cap([coarse.curve])
