import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cia_cli import InputError, attack_mia, train
from cia_cli.stats.intervals import share
from cia_cli.stats.thresholds import Threshold, p_values, require_rate
from tests.samples import noisy_table, save

TIED_SCORES = st.lists(st.integers(0, 8).map(float), min_size=19, max_size=60).map(np.array)


@given(TIED_SCORES, TIED_SCORES, st.sampled_from([0.05, 0.1, 0.29, 0.5, 0.999]))
def test_flags_exactly_the_p_values_at_or_below_the_rate(scores, calibration, fpr):
    slow = [(1 + (calibration >= score).sum()) / (len(calibration) + 1) for score in scores]
    np.testing.assert_array_equal(p_values(scores, calibration), slow)
    np.testing.assert_array_equal(
        Threshold.calibrated(calibration, fpr).flag(scores), np.array(slow) <= fpr
    )


@pytest.mark.parametrize(("fpr", "needed"), [(0.01, 99), (0.001, 999), (0.003, 333), (0.05, 19)])
def test_too_small_a_rate_names_the_number_it_needs(fpr, needed):
    require_rate(fpr, needed)
    with pytest.raises(InputError, match=f"at least {needed} calibration"):
        require_rate(fpr, needed - 1)


@pytest.mark.parametrize(("size", "fpr"), [(5000, 0.01), (299, 0.1), (199, 0.005)])
def test_over_many_seeds_the_rate_is_met_and_the_intervals_cover(size, fpr):
    shift = 1.5
    true_tpr = stats.norm.sf(stats.norm.isf(fpr) - shift)
    achieved, fpr_covered, tpr_covered = [], [], []
    for seed in range(300):
        calibration, non_members, noise = np.random.default_rng(seed).normal(size=(3, size))
        threshold = Threshold.calibrated(calibration, fpr)
        rate, tpr = threshold.measure(non_members, share), threshold.measure(noise + shift, share)
        achieved.append(rate.value)
        fpr_covered.append(rate.low <= fpr <= rate.high)
        tpr_covered.append(tpr.low <= true_tpr <= tpr.high)
    assert abs(np.mean(achieved) - fpr) < 3 * stats.sem(achieved)
    # Intervals that ignore the threshold's randomness cover about 85% and under 70%.
    assert np.mean(fpr_covered) > 0.92
    assert np.mean(tpr_covered) > 0.92


@pytest.mark.slow
def test_over_many_trained_runs_the_rate_achieved_is_the_one_asked_for(tmp_path):
    source = save(noisy_table(1200, features=6), tmp_path / "data.parquet")
    settings = {"data.source": str(source), "split.test": 798, "split.members": 100}
    settings |= {"federation.rounds": 1, "federation.clients": 2}
    achieved = {"loss": [], "grad": []}
    for seed in range(25):
        run = train(settings=settings | {"seed": seed}).run
        for method, rates in achieved.items():
            rates.append(attack_mia(method, run=run, fpr=0.1).mia.fpr.value)
    for rates in achieved.values():
        assert np.mean(rates) == pytest.approx(0.1, abs=0.013)
        assert np.std(rates) > 0.01, "the threshold must not come from the evaluated records"
