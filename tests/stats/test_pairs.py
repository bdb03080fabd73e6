import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from raybench.stats import signflip
from raybench.stats.pairs import Pairs


def counted_p(differences):
    """The two-sided p-value from every sign pattern, in exact arithmetic."""
    observed = abs(sum(differences))
    sums = [0]
    for d in differences:
        sums = [total + sign * d for total in sums for sign in (1, -1)]
    return sum(abs(total) >= observed for total in sums) / len(sums)


def convolved_p(differences):
    """The same for many whole numbers, from the distribution of their sum."""
    chances = np.ones(1)
    for d in np.abs(differences):
        chances = (np.pad(chances, (2 * d, 0)) + np.pad(chances, (0, 2 * d))) / 2
    return chances[np.abs(np.arange(chances.size) - chances.size // 2) >= abs(sum(differences))].sum()


def of_differences(d, lower_is_better=False):
    return Pairs(np.zeros(len(d)), d, lower_is_better)


def gaussian(n, shift=0.3, seed=0):
    rng = np.random.default_rng([n, seed])
    baseline = rng.normal(size=n)
    return baseline, baseline + rng.normal(shift, size=n)


@pytest.mark.parametrize("n", [2, 3, 5, 8, 12, 13])
def test_the_exact_test_agrees_with_scipy(n):
    for seed in range(5):
        baseline, idea = gaussian(n, seed=seed)
        expected = stats.permutation_test(
            (idea, baseline),
            lambda a, b, axis: (a - b).mean(axis),
            permutation_type="samples",
            n_resamples=np.inf,
        )
        assert Pairs(baseline, idea, True).p_value() == pytest.approx(expected.pvalue, abs=1e-12)


@given(
    st.lists(st.tuples(st.integers(930, 940), st.integers(930, 942)), min_size=1, max_size=14),
    st.sampled_from([1000, 997, 3000]),
    st.sampled_from([np.float64, np.float32]),
)
def test_accuracies_tie_as_their_fractions_do(counts, test_size, precision):
    scores = (np.array(counts).astype(precision) / precision(test_size)).astype(float)
    expected = counted_p([idea - baseline for baseline, idea in counts])
    assert Pairs(*scores.T, False).p_value() == expected


@pytest.mark.parametrize("n", [17, 24, 32, 36])
def test_meeting_in_the_middle_is_exact(n):
    rng = np.random.default_rng(n)
    baseline, d = rng.integers(800, 900, n), rng.integers(-9, 14, n)
    assert Pairs(baseline / 1000, (baseline + d) / 1000, True).p_value() == pytest.approx(
        convolved_p(d), rel=1e-12
    )


@pytest.mark.parametrize("n", [37, 64, 200])
def test_sampling_estimates_the_exact_p_value_the_same_way_each_time(n):
    d = np.random.default_rng(n).integers(-9, 12, n)
    exact, sampled = convolved_p(d), of_differences(d).p_value()
    assert sampled == pytest.approx(exact, abs=4 * math.sqrt(exact / 99_999) + 1e-5)
    assert sampled == of_differences(d).p_value() == of_differences(-d).p_value()


def test_the_threshold_sets_how_small_a_sampled_p_value_can_be():
    pairs = of_differences(np.arange(1, 65))
    assert pairs.p_value() == 1 / 100_000
    assert pairs.p_value(threshold=2.0**-16) == 1 / (20 * 2**16 + 1)


@pytest.mark.parametrize("start", [16_000_000, 1_000_000.5])
def test_large_whole_numbers_keep_their_differences(start):
    baseline = start + np.arange(8)
    assert Pairs(baseline, baseline + np.array([1, 2, 1, 3, 1, 2, -1, 2]), True).p_value() == counted_p(
        [1, 2, 1, 3, 1, 2, -1, 2]
    )


def test_one_huge_score_does_not_hide_the_other_seeds():
    baseline = np.float32([1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.8])
    idea = baseline + np.float32(0.1)
    idea[3] = 3e20
    assert Pairs(baseline, idea, True).p_value() == 2 / 256


def test_differences_of_float32_rounding_alone_are_ties():
    baseline = np.float32([1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.8])
    pairs = Pairs(baseline, np.nextafter(baseline, np.float32(2)), True)
    assert pairs.p_value() == 1
    assert pairs.interval(0.05)[0] == 0


@given(st.lists(st.integers(-6, 9), min_size=1, max_size=9), st.sampled_from([0.01, 0.05, 0.1, 0.3]))
def test_the_interval_is_the_kth_subset_mean(d, alpha):
    subsets = (s for size in range(1, len(d) + 1) for s in itertools.combinations(d, size))
    means, k = sorted(Fraction(sum(s), len(s)) for s in subsets), math.floor(alpha * 2 ** (len(d) - 1))
    expected = (float(means[k - 1]), float(means[-k])) if k else (-math.inf, math.inf)
    assert of_differences(d).interval(alpha) == pytest.approx(expected)


@settings(max_examples=60)
@given(
    st.sampled_from([6, 8, 13, 21, 24, 40]).flatmap(
        lambda n: st.lists(st.integers(-2, 4), min_size=n, max_size=n)
    ),
    st.sampled_from([0.001, 0.01, 0.05]),
)
def test_the_interval_leaves_out_zero_exactly_when_the_test_rejects(d, alpha):
    baseline = 900 + np.arange(len(d))
    pairs = Pairs(baseline / 1000, (baseline + d) / 1000, True)
    low, high = pairs.interval(alpha)
    assert (not low <= 0 <= high) == (pairs.p_value(alpha) <= alpha)


@pytest.mark.parametrize("n", [21, 27, 32, 50])
@pytest.mark.parametrize("alpha", [0.05, 0.0005])
def test_the_ends_of_a_searched_interval_are_where_the_test_turns(n, alpha):
    baseline, idea = gaussian(n)
    for end, outward in zip(Pairs(baseline, idea, True).interval(alpha), (-1e-5, 1e-5), strict=True):
        assert Pairs(baseline, idea - end - outward, True).p_value(alpha) <= alpha
        assert Pairs(baseline, idea - end + outward, True).p_value(alpha) > alpha


def test_searching_survives_an_outlier_and_a_constant():
    d = np.append(np.random.default_rng(0).normal(1, 0.1, 21), 1e25)
    means = np.sort(signflip.subset_sums(d)[1:] / signflip.subset_sizes(22)[1:])
    k = signflip.rank(22, 0.05)
    assert signflip.interval(d, 0.05) == pytest.approx((means[k - 1], means[-k]), rel=1e-6)
    assert signflip.interval(np.full(22, 0.3), 0.05) == pytest.approx((0.3, 0.3))


@pytest.mark.parametrize("n", [8, 16, 22, 64])
@pytest.mark.parametrize("lower_is_better", [True, False])
def test_margins_agree_with_the_interval(n, lower_is_better):
    pairs = Pairs(*gaussian(n, shift=0.05), lower_is_better)
    low, high = pairs.interval(0.1)
    reach, harm = max(-low, high), high if lower_is_better else -low
    assert pairs.within(reach + 1e-5, 0.1)
    assert not pairs.within(reach - 1e-5, 0.1)
    assert pairs.p_no_worse(harm + 1e-5) <= 0.05 < pairs.p_no_worse(harm - 1e-5)


def test_gain_and_wins_follow_the_direction():
    lower, higher = (Pairs([3, 3, 3, 3], [1, 2, 3, 4], direction) for direction in (True, False))
    assert (lower.mean, lower.gain, lower.wins) == (-0.5, 0.5, 2)
    assert (higher.mean, higher.gain, higher.wins) == (-0.5, -0.5, 1)


@pytest.mark.parametrize(("lower_is_better", "loss"), [(True, 3), (False, -3)])
def test_a_diverged_arm_loses_its_pair_by_the_largest_difference(lower_is_better, loss):
    pairs = Pairs([5, 5, 5, None, math.inf], [6, 2, math.nan, 5, None], lower_is_better)
    assert pairs.d.tolist() == [1, -3, loss, -loss, 0]
    assert (pairs.baseline_failures, pairs.idea_failures, pairs.baseline_mean) == (2, 2, 5)
    assert pairs.in_units


def test_with_no_finite_difference_only_signs_are_tested():
    pairs = Pairs([1e20] * 8, [None] * 7 + [1e20], True)
    assert pairs.signs_only and not pairs.in_units and not pairs.all_zero
    assert pairs.gain < 0
    assert pairs.p_value() == 2 / 128
    assert pairs.p_no_worse(margin=1e9) == 1


def test_divergence_is_never_taken_for_no_effect():
    assert Pairs([1, 2], [1, 2], True).all_zero
    assert not Pairs([None] * 8, [None] * 8, True).all_zero
    assert not Pairs([None] * 8, [None] * 8, True).within(1, 0.1)
    baseline, idea = gaussian(16)
    assert Pairs(baseline, idea, True).within(100, 0.1)
    assert not Pairs(baseline, [None, *idea[1:]], True).within(100, 0.1)


def fixed_test_set(rng, n, effect=0.0):
    """Each arm has its own luck on each block, the same on every seed."""
    blocks = rng.normal(size=(2, 1, 20)) + 0.3 * rng.normal(size=(2, n, 20))
    blocks[1] += effect
    return *blocks.mean(axis=2), False, *blocks


@pytest.mark.parametrize("n", [8, 32])
def test_a_fixed_test_set_adds_the_variance_of_its_blocks(n):
    arguments = fixed_test_set(np.random.default_rng(1), n, effect=0.8)
    baseline, idea, _, baseline_blocks, idea_blocks = arguments
    d, b = idea - baseline, (idea_blocks - baseline_blocks).mean(axis=0)
    t = stats.t(min(n - 1, 19), d.mean(), math.sqrt(d.var(ddof=1) / n + b.var(ddof=1) / 20))
    assert Pairs(*arguments).p_value() == pytest.approx(2 * t.cdf(0))
    assert Pairs(*arguments).p_no_worse(0.05) == pytest.approx(t.cdf(-0.05))
    assert Pairs(*arguments).interval(0.05) == pytest.approx(t.interval(0.95))


def test_equal_arms_on_a_fixed_test_set_get_few_claims():
    rng = np.random.default_rng(2)
    studies = [fixed_test_set(rng, 16) for _ in range(500)]
    assert np.mean([Pairs(*study[:3]).p_value() <= 0.05 for study in studies]) > 0.5
    assert np.mean([Pairs(*study).p_value() <= 0.05 for study in studies]) < 0.06


def test_diverged_seeds_and_undefined_blocks_are_left_out_of_the_blocks():
    baseline_blocks = [[1.0, 2.0, None, 3.0]] * 3
    pairs = Pairs([2, 2, 2], [3, None, 4], True, baseline_blocks, [[2, 4, 1, 6], None, [2, 4, 1, 6]])
    assert pairs.test_set_error == pytest.approx(stats.sem([1, 2, 3]))
    assert Pairs([2] * 8, [3] * 8, True, [None] * 8, [None] * 8).p_value() == 1


def test_protocol_v1_counts_its_fixed_patterns():
    baseline, idea = gaussian(9)
    signs = np.random.default_rng(0).choice([-1, 1], size=(20_000, 9))
    d = idea - baseline
    assert Pairs(baseline, idea, True).p_value_v1() == np.mean(np.abs(signs @ d) >= abs(d.sum()) - 1e-12)
    assert Pairs(baseline, baseline, True).p_value_v1() == 1


@pytest.mark.parametrize("scores", [([1, 2], [1]), ([], []), ([[1]], [[1]])])
def test_scores_must_come_in_pairs(scores):
    with pytest.raises(ValueError, match="not pairs"):
        Pairs(*scores, True)
