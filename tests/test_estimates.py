"""The intervals of plot.py: against known values, and by how often they hold the truth."""

import numpy as np
import pytest
import scipy.stats
from nnx_rl.estimates import improvement, iqm, mean_of

TRIALS = 1000  # so a share of 95% has a standard error of 0.7%


def coverage(estimates, truth):
    return np.mean([low <= truth <= high for _, low, high in estimates])


def test_the_mean_has_students_interval():
    scores = [15.9492, 15.3222, 15.8388, 15.5602, 16.0391]
    np.testing.assert_allclose(mean_of(scores)[1:], scipy.stats.ttest_1samp(scores, 0).confidence_interval())
    np.testing.assert_allclose(iqm([np.array(scores[:3])]), mean_of(scores[:3]))


def test_the_iqm_has_the_interval_of_yuens_test():
    """Against a constant, that test is of one sample."""
    assert iqm([np.array([0, 1, 2, 3]), np.array([4, 6, 100, -50])]).value == 2.5
    scores = np.random.default_rng(0).exponential(size=11)
    oracle = scipy.stats.ttest_ind(scores, [-1e-9, 0, 0, 1e-9], equal_var=False, trim=0.25).confidence_interval()
    np.testing.assert_allclose(iqm([scores]), [scipy.stats.trim_mean(scores, 0.25), *oracle])


def test_improvement_is_mann_whitneys_share_with_wilsons_interval():
    random = np.random.default_rng(0)
    ours, theirs = ([random.integers(9, size=n) + shift for n in (6, 9)] for shift in (2, 0))
    shares = [scipy.stats.mannwhitneyu(x, y).statistic / len(x) ** 2 for x, y in zip(ours, theirs, strict=True)]
    assert improvement(ours, theirs).value == pytest.approx(np.mean(shares))
    oracle = scipy.stats.binomtest(3, 5).proportion_ci(method="wilson")
    np.testing.assert_allclose(improvement([np.arange(5)], [np.full(8, 1.5)]), [0.6, *oracle])


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_the_interval_of_a_mean_holds_the_truth_95_times_in_100(seeds):
    _, low, high = mean_of(np.random.default_rng(seeds).normal(size=(seeds, 20_000)))
    assert np.mean((low <= 0) & (high >= 0)) == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize(("seeds", "centres"), [(4, [0]), (5, [0]), (10, [0]), (3, [-1, 0, 1]), (5, [-9, 0, 0, 9])])
def test_the_interval_of_an_iqm_holds_the_truth(seeds, centres):
    """The environments lie symmetrically about 0, so that is the IQM."""
    draws = np.random.default_rng(seeds).normal(np.c_[centres], size=(TRIALS, len(centres), seeds))
    assert 0.93 <= coverage([iqm(list(scores)) for scores in draws], 0) < 0.99


@pytest.mark.parametrize(("seeds", "envs", "shift", "spread"), [(3, 1, 1, 1), (5, 1, 0, 0), (5, 1, 2, 1), (5, 3, 1, 0)])
def test_the_interval_of_an_improvement_holds_the_truth(seeds, envs, shift, spread):
    """A rival with no spread is the hardest. Then five seeds are five coin tosses, and the coverage is 15 in 16."""
    ours, theirs = np.random.default_rng(seeds).normal(size=(2, TRIALS, envs, seeds))
    estimates = [improvement(list(x + shift), list(y * spread)) for x, y in zip(ours, theirs, strict=True)]
    assert coverage(estimates, scipy.stats.norm.cdf(shift / np.hypot(1, spread))) >= 0.92
