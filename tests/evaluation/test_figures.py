import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from cia_cli.core.truth import NOBODY, Truth
from cia_cli.kinds.chain import chain_figures
from cia_cli.kinds.membership import Verdicts, membership_figures
from cia_cli.kinds.source import label_only_guess
from cia_cli.stats.intervals import auc, proportion
from cia_cli.stats.thresholds import Threshold

SCORES = st.lists(st.integers(0, 6).map(float), min_size=1, max_size=30).map(np.array)


def chained(scores, owner, guess, prior=None, threshold=0.5):
    verdicts = Verdicts(
        "test", scores, Threshold(threshold), owner != NOBODY, np.arange(len(owner)), prior
    )
    chain = chain_figures("test", lambda flagged: np.where(flagged, guess, NOBODY), verdicts, owner)
    return membership_figures(verdicts), chain


@given(SCORES, SCORES)
def test_auc_equals_scikit_learns(members, non_members):
    truth = [1] * len(members) + [0] * len(non_members)
    figure = auc(members, non_members)
    assert figure.value == pytest.approx(roc_auc_score(truth, [*members, *non_members]))
    assert 0 <= figure.low <= figure.value <= figure.high <= 1


@given(st.integers(0, 50), st.integers(0, 50))
def test_proportion_has_the_exact_binomial_interval(successes, failures):
    trials = max(successes + failures, 1)
    figure = proportion(successes, trials)
    exact = stats.binomtest(successes, trials).proportion_ci()
    assert (figure.low, figure.high) == pytest.approx(exact)


@pytest.mark.parametrize("shift", [0, 1, 2.5])
def test_auc_interval_covers_95_percent(shift):
    rng, true = np.random.default_rng(0), stats.norm.cdf(shift / np.sqrt(2))
    figures = [auc(rng.normal(size=80) + shift, rng.normal(size=120)) for _ in range(500)]
    assert 0.92 < np.mean([figure.low <= true <= figure.high for figure in figures]) < 0.98


def test_perfect_and_empty_results_keep_their_doubt():
    assert auc(np.ones(20), np.zeros(20)).low < 0.9
    assert proportion(0, 20).high == pytest.approx(1 - 0.025 ** (1 / 20))


def test_figures_of_a_worked_example():
    owner = np.array([0, 0, 1, 1, 1, NOBODY, NOBODY, NOBODY, NOBODY, NOBODY])
    guess = np.array([0, 1, 1, 1, 1, 0, 0, 1, 1, 1])
    scores = np.array([1, 1, 1, 0, 0, 1, 0, 0, 0, 0.0])
    mia, chain = chained(scores, owner, guess)
    assert (mia.precision.value, mia.tpr.value, mia.fpr.value) == (3 / 4, 3 / 5, 1 / 5)
    assert (chain.accuracy.value, chain.recall.value) == (2 / 4, 2 / 5)
    assert chain.accuracy_without_non_members.value == 2 / 3

    # Nine times as many non-members is a prior of 0.1.
    rows = np.concatenate([np.arange(5), np.tile(np.arange(5, 10), 9)])
    diluted_mia, diluted_chain = chained(scores[rows], owner[rows], guess[rows])
    restated_mia, restated_chain = chained(scores, owner, guess, prior=0.1)
    assert restated_mia.precision.value == pytest.approx(diluted_mia.precision.value)
    assert restated_chain.accuracy.value == pytest.approx(diluted_chain.accuracy.value)
    assert (restated_mia.tpr, restated_chain.recall) == (mia.tpr, chain.recall)


@pytest.mark.parametrize("prior", [None, 0.1])
def test_nothing_flagged_is_undefined_and_not_zero(prior):
    mia, chain = chained(np.zeros(4), np.array([0, 1, NOBODY, NOBODY]), np.zeros(4, int), prior)
    assert (mia.precision, chain.accuracy, chain.accuracy_without_non_members) == (None,) * 3
    assert (mia.tpr.value, chain.recall.value) == (0, 0)


def test_intervals_at_another_prior_cover():
    tpr, fpr, right, prior = 0.3, 0.02, 0.6, 0.05
    precision = prior * tpr / (prior * tpr + (1 - prior) * fpr)
    rng, owner = np.random.default_rng(0), np.repeat([0, NOBODY], 500)
    covered = []
    for _ in range(150):
        scores = (rng.random(1000) < np.repeat([tpr, fpr], 500)).astype(float)
        mia, chain = chained(scores, owner, (rng.random(1000) > right).astype(int), prior)
        covered.append(
            (
                mia.precision.low <= precision <= mia.precision.high,
                chain.accuracy.low <= precision * right <= chain.accuracy.high,
            )
        )
    assert np.mean(covered, axis=0).min() > 0.92


def test_label_only_control_names_the_largest_holder_of_the_class():
    labels = np.array([0, 0, 0, 1, 1, 1, 0, 0, 0])
    owner = np.array([1, 1, 0, 0, 0, 2, NOBODY, NOBODY, NOBODY])
    truth = Truth(("a", "b", "c"), owner, np.full(9, "evaluate"))
    assert label_only_guess(labels, truth).tolist() == [1, 1, 1, 0, 0, 0, 1, 1, 1]
