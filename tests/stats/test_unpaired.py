import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from raybench.stats import assumptions, power
from raybench.stats.unpaired import Samples

quick = settings(max_examples=60, derandomize=True, deadline=None)
draws = given(st.integers(0, 10**6), st.integers(2, 12), st.integers(1, 12), st.booleans())


@quick
@draws
def test_it_is_students_test_with_the_larger_of_two_variances(seed, m, n, lower):
    generator = np.random.default_rng(seed)
    baseline, idea = generator.normal(size=m), generator.normal(1, 2, size=n)
    samples = Samples(baseline, idea, lower)
    oracle = stats.ttest_ind(idea, baseline)
    if n > 1 and idea.std(ddof=1) > baseline.std(ddof=1):
        sd = idea.std(ddof=1)
        oracle = stats.ttest_ind_from_stats(idea.mean(), sd, n, baseline.mean(), sd, m)
    else:
        assert samples.interval(0.05) == pytest.approx(tuple(oracle.confidence_interval()))
    assert samples.p_value() == pytest.approx(oracle.pvalue)
    assert samples.t() == pytest.approx(-oracle.statistic if lower else oracle.statistic)


@quick
@draws
def test_the_interval_agrees_with_both_tests(seed, m, n, lower):
    generator = np.random.default_rng(seed)
    baseline, idea = generator.normal(size=m), generator.normal(size=n)
    low, high = Samples(baseline, idea, lower).interval(0.1)
    assert Samples(baseline, idea - low, lower).p_value() == pytest.approx(0.1)
    assert Samples(baseline, idea, lower).p_no_worse(high if lower else -low) == pytest.approx(0.05)


def test_the_noise_is_never_less_than_that_of_rounding():
    samples = Samples([3.28] * 19 + [3.29], [3.27] * 19 + [3.28], True)
    assert samples.sd == pytest.approx(0.01 / math.sqrt(12))


def test_an_arm_whose_seeds_change_nothing_counts_as_one_run():
    baseline = [1.0, 1.2, 0.9, 1.1]
    assert Samples(baseline, [0.8] * 8, True).p_value() == Samples(baseline, [0.8], True).p_value()
    frozen = Samples([1.0] * 10, [0.5] * 8, True)
    assert (frozen.p_value(), frozen.interval(0.05), frozen.within(9.0, 0.1)) == (
        1,
        (-math.inf, math.inf),
        False,
    )


@pytest.mark.parametrize(("lower", "worst"), [(True, 5.0), (False, 1.0)])
def test_a_diverged_run_counts_as_the_worst_score_of_either_arm(lower, worst):
    diverged, filled = (Samples([3.0, 4.0, 5.0], [1.0, 2.0, last], lower) for last in (None, worst))
    assert (diverged.mean, diverged.sd, diverged.excess_failures) == (filled.mean, filled.sd, 1 / 3)


@pytest.mark.parametrize("others_failed", [0, 1, 3])
def test_an_arm_that_always_diverges_gets_fishers_test(others_failed):
    other = [None] * others_failed + list(range(6 - others_failed))
    oracle = stats.fisher_exact([[4, 0], [others_failed, 6 - others_failed]], alternative="greater").pvalue
    for samples, sign in ((Samples(other, [None] * 4, True), -1), (Samples([None] * 4, other, True), 1)):
        assert samples.p_value() == pytest.approx(2 * oracle) and sign * samples.gain > 0
    assert Samples([None] * 4, [None] * 4, True).p_value() == 1


def test_a_fixed_test_set_adds_the_spread_of_its_blocks():
    generator = np.random.default_rng(0)
    luck = generator.normal(size=20)
    baseline, idea = (generator.normal(0, 0.001, size=(n, 1)) + own for n, own in ((6, 0 * luck), (4, luck)))
    samples = Samples(baseline.mean(axis=1), idea.mean(axis=1), True, baseline, idea)
    assert samples.error == pytest.approx(stats.sem(luck), rel=1e-3)


def test_the_runs_needed_have_the_power_that_they_promise():
    n = power.seeds_needed(1.0, 1.0, paired=False)
    scores = np.random.default_rng(0).normal(size=(2, 4000, n))
    assert n == 17  # The textbook figure for one standard deviation.
    assert (stats.ttest_ind(scores[0] + 1, scores[1], axis=1).pvalue < 0.05).mean() == pytest.approx(
        0.8, abs=0.03
    )


def test_the_checks_of_the_assumptions_raise_false_alarms_at_their_level():
    scores = np.random.default_rng(0).normal(size=(1500, 14))
    spread = np.mean([assumptions.unequal_spread(row[:8], row[8:])[1] < 0.1 for row in scores])
    outliers = np.mean([assumptions.outlier(row[:8])[1] < 0.1 for row in scores])
    assert (spread, outliers) == pytest.approx((0.1, 0.1), abs=0.025)
