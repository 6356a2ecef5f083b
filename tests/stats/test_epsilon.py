import numpy as np
import pytest
from opacus.accountants import PRVAccountant

from cia_cli.stats import epsilon


@pytest.mark.parametrize("true", [0.0, 1.0])
def test_the_bound_seldom_passes_the_epsilon_of_randomised_response(true):
    rng, bounds = np.random.default_rng(0), []
    for _ in range(200):
        planted = rng.random(400) < 0.5
        said = planted ^ (rng.random(400) > 1 / (1 + np.exp(-true)))
        bounds.append(epsilon.from_scores([said + 0.1 * rng.random(400)], planted, 1e-5, 0.05))
    assert np.sum(np.array(bounds) > true) <= 16
    assert np.median(bounds) >= 0.6 * true


def test_guesses_that_are_all_right_give_the_closed_form():
    """With no delta, r right guesses have the chance (e^eps / (1 + e^eps))^r."""
    chance = 0.05 ** (1 / 100)
    assert epsilon.from_guesses(100, 100, 100, 0, 0.05) == pytest.approx(
        np.log(chance / (1 - chance))
    )


@pytest.mark.parametrize("mu", [0.0, 0.5, 3.0])
def test_separation_lies_just_below_the_true_one(mu):
    present, absent = np.random.default_rng(0).normal([[mu], [0]], size=(2, 25_000))
    assert mu - 0.12 < epsilon.separation(present, absent, 0.05) <= mu


@pytest.mark.parametrize(
    ("noise", "rate", "steps"), [(1.0, 0.05, 400), (4.0, 0.2, 100), (2.0, 1.0, 5)]
)
@pytest.mark.filterwarnings("ignore")
def test_composition_lies_just_below_a_tight_accountant(noise, rate, steps):
    accountant = PRVAccountant()
    accountant.history = [(noise, rate, steps)]
    tight = accountant.get_epsilon(1e-5)
    assert 0.6 * tight < epsilon.composed(1 / noise, rate, steps, 1e-5) <= tight
