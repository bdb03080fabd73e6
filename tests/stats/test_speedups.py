"""The statistics of speed-ups and ladders, against SciPy, brute force and known curves."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from raybench.analysis.speedups import cost_ratio
from raybench.stats.means import Estimate, NoisyMean, tuning_error, weighted_sum
from raybench.stats.speedup import matching_length
from raybench.stats.trend import trend_of

seeded = settings(derandomize=True, max_examples=30, deadline=None)
WOBBLE = np.array([-1.0, 1.0] * 8)


def around(value, sd=0.01):
    return NoisyMean(value + sd * WOBBLE)


@seeded
@given(st.integers(0, 10**6), st.integers(2, 20))
def test_a_difference_has_the_paired_t_interval(seed, count):
    first, second = np.random.default_rng(seed).normal(size=(2, count))
    expected = stats.ttest_rel(first, second).confidence_interval(0.9)
    assert (NoisyMean(first) - NoisyMean(second)).interval(0.1) == pytest.approx(tuple(expected))


def test_a_fixed_test_set_adds_an_error_that_no_seed_removes():
    blocks = np.random.default_rng(0).normal(size=20)
    expected = stats.ttest_1samp(blocks, 0).confidence_interval()
    assert NoisyMean(np.full(500, blocks.mean()), blocks).interval(0.05) == pytest.approx(tuple(expected))
    assert NoisyMean(WOBBLE + 9, np.full(20, np.nan)).estimate(0.05) == (9, None, None)


def test_a_ratio_has_the_jackknifes_error():
    generator = np.random.default_rng(1)
    below = generator.normal(10, 1, 200)
    above = 0.3 * below + generator.normal(0, 0.2, 200)
    without_each = (above.sum() - above) / (below.sum() - below)
    ratio = NoisyMean(above).over(NoisyMean(below))
    assert ratio.value == pytest.approx(above.mean() / below.mean())
    assert ratio.sd / math.sqrt(200) == pytest.approx(without_each.std() * math.sqrt(199), rel=0.01)


@pytest.mark.parametrize("lead", [0.01, 0.4, 1.5])
def test_the_tuning_error_is_the_root_mean_square_regret(lead):
    true_leads = np.random.default_rng(0).normal(lead, 1 / math.sqrt(4), 1_000_000)
    expected = math.sqrt(np.mean(np.minimum(true_leads, 0) ** 2))
    assert tuning_error([0.0] * 4, [[lead] * 4, [9.0] * 4], 1.0) == pytest.approx(expected, rel=0.05)
    assert tuning_error([0.0] * 4, [[lead] * 4], 0.6, 0.4) == pytest.approx(expected, rel=0.05)
    assert tuning_error([0.0] * 4, [[0.0] * 4, [None] * 4, []], 1.0) == 0


@seeded
@given(st.floats(-3, 3).filter(lambda power: abs(power) > 0.01), st.floats(0.26, 7.9))
def test_without_noise_the_interval_holds_the_truth_for_any_power_law(power, truth):
    leads = {at: around((truth**power - at**power) / power, 1e-9) for at in (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)}
    value, low, high = matching_length(leads, 0.05)
    assert low <= truth <= high and low <= value <= high and high / low < 1.45


@seeded
@given(st.integers(0, 10**6))
def test_every_length_that_a_t_test_keeps_lies_in_the_interval(seed):
    noise = np.random.default_rng(seed).normal(0, 0.3, (3, 8))
    short, long = 1 + noise[0] - noise[2], -1 + noise[1] - noise[2]
    _, low, high = matching_length({1.0: NoisyMean(short), 1.01: NoisyMean(long)}, 0.05)
    shares = np.linspace(0, 1, 501)
    kept = shares[
        stats.ttest_1samp(np.outer(1 - shares, short) + np.outer(shares, long), 0, axis=1).pvalue > 0.05
    ]
    assert (low, high) == pytest.approx((1 + 0.01 * kept[0], 1 + 0.01 * kept[-1]), abs=1e-4)


@pytest.mark.parametrize(
    ("leads", "expected"),
    [
        ({1: 3, 2: 2, 4: 1}, (None, 4, None)),
        ({1: 3, 2: 2, 4: 0.001, 8: 1}, (None, 2, None)),
        ({0.25: -1, 0.5: -2, 1: -3}, (None, None, 0.25)),
        ({0.5: 0.001, 1: 0.001, 2: 0.001}, (None, None, None)),
    ],
)
def test_nothing_is_extrapolated(leads, expected):
    assert matching_length({float(at): around(lead) for at, lead in leads.items()}, 0.05) == expected


def test_an_exact_match_is_covered_even_if_the_baseline_is_better_when_shorter():
    tie = NoisyMean(np.zeros(16))
    assert matching_length({1.0: around(1), 2.0: tie, 4.0: around(-1)}, 0.05) == (2, 2, 2)
    value, low, high = matching_length({0.25: around(1), 0.5: around(-1), 1.0: tie, 2.0: around(1)}, 0.05)
    assert value == 1 and low < 0.5 and high is None


def test_a_tenth_fewer_steps_at_three_times_the_cost_loses():
    length, baseline = Estimate(1 / 0.9, 1.05, 1.2), {1.0: [10.0] * 4, 2.0: [20.0] * 4}
    counted, timed = (cost_ratio(length, baseline, [30.0] * 4, timed=flag) for flag in (False, True))
    assert [counted.estimate, *counted.ci95] == pytest.approx([1 / 2.7, 0.35, 0.4])
    assert timed.ci95[0] < 0.35 and 0.4 < timed.ci95[1] < 1


def test_a_start_up_time_is_not_multiplied_and_unsteady_timings_show_nothing():
    steady = {1.0: [15.0], 2.0: [20.0], 4.0: [30.0]}
    assert cost_ratio(Estimate(3, 3, 3), steady, [15.0], timed=True).estimate == pytest.approx(25 / 15)
    low, high = cost_ratio(Estimate(1, 1, 1), {0.7: [12.0], 1.0: [8.0], 1.4: [20.0]}, [18.0], timed=True).ci95
    assert low < 1 < high


def test_the_slope_is_the_mean_of_each_seeds_own_so_shared_luck_cancels():
    generator = np.random.default_rng(2)
    gains = np.array([3, 2.9, 2.7])[:, None] + generator.normal(0, 1, 16) + generator.normal(0, 0.05, (3, 16))
    trend = trend_of([0, 1, 3], list(map(NoisyMean, gains)), [around(10)] * 3, 0.05)
    slopes = [stats.linregress([0, 1, 3], seed).slope for seed in gains.T]
    assert trend.slope == pytest.approx(
        (np.mean(slopes), *stats.ttest_1samp(slopes, 0).confidence_interval())
    )
    assert trend.shape == "fades"


@pytest.mark.parametrize(
    ("gains", "sd", "baselines", "expected"),
    [
        ((1, 2, 3), 0.3, (9, 9, 9), ("grows", "gain")),
        ((2, 1, 0), 0.3, (9, 9, 9), ("fades", "gain")),
        ((1, 0, -1), 0.3, (9, 9, 9), ("reverses", "gain")),
        ((-1, -2, -3), 0.3, (9, 9, 9), ("grows", "harm")),
        ((2, 2, 2), 0.3, (9, 9, 9), ("holds", "gain")),
        ((2, 2, 2), 0.3, (0, 0, 0), ("holds", "gain")),
        ((2, 2, 2), 0.1, (8, 4, 2), ("holds", "gain")),
        ((4, 2, 1), 0.1, (8, 4, 2), ("holds", "gain")),
        ((2, 2, 2), 2.0, (9, 9, 9), ("not known", "gain")),
        ((1, 5, 1), 0.3, (9, 9, 9), ("not known", "gain")),
        ((0, 0, 0), 0.3, (9, 9, 9), ("not known", None)),
    ],
)
def test_each_shape_needs_its_own_evidence(gains, sd, baselines, expected):
    noise = np.random.default_rng(3).normal(0, sd, (3, 16))
    noise -= noise.mean(axis=1, keepdims=True)
    means = [NoisyMean(gain + own) for gain, own in zip(gains, noise, strict=True)]
    trend = trend_of([5, 6, 7], means, list(map(around, baselines)), 0.05)
    assert (trend.shape, trend.effect) == expected
    assert trend.word.startswith("harm") == (gains[0] < 0)
    assert trend.holds_as_share == (gains == (4, 2, 1))


def test_separate_tuning_errors_do_not_cancel_in_a_difference():
    first, second = (NoisyMean(np.zeros(1000), tuning=np.array(own)) for own in ([3.0, 0], [0, 4.0]))
    assert weighted_sum([first, second], [1, -1]).interval(0.05)[1] == pytest.approx(5 * 1.96, rel=0.01)
