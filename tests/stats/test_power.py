import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestPower

from raybench.stats import power
from raybench.stats.multiple import benjamini_hochberg, holm
from raybench.stats.pairs import Pairs


@pytest.mark.parametrize("size", [1, 2, 7, 200])
def test_holm_agrees_with_statsmodels(size):
    p = np.random.default_rng(size).choice(np.geomspace(1e-6, 1, 40), size)
    assert holm(p) == pytest.approx(multipletests(p, method="holm")[1])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_benjamini_hochberg_agrees_with_scipy(p):
    assert benjamini_hochberg(p) == pytest.approx(stats.false_discovery_control(p))


@pytest.mark.parametrize(
    ("n", "alpha"),
    [(6, 0.05), (7, 0.05), (8, 0.05), (9, 0.05), (11, 0.05), (16, 0.05), (10, 0.01), (14, 0.001)],
)
def test_mde80_is_found_four_times_in_five(n, alpha):
    studies = np.random.default_rng(n).normal(power.mde80(2.0, n, alpha), 2.0, size=(1500, n))
    found = np.mean([Pairs(np.zeros(n), d, False).p_value() <= alpha for d in studies])
    assert found == pytest.approx(0.81, abs=0.045)


@pytest.mark.parametrize(("effect", "alpha"), [(0.5, 0.05), (0.1, 0.05), (0.8, 0.05 / 200), (0.3, 0.001)])
def test_seeds_needed_agrees_with_statsmodels(effect, alpha):
    expected = TTestPower().solve_power(effect, alpha=alpha, power=0.8)
    assert power.seeds_needed(-3 * effect, 3.0, alpha) == math.ceil(expected)


@pytest.mark.parametrize(("alpha", "fewest"), [(0.05, 6), (2 / 256, 8), (0.05 / 7, 9), (0.05 / 200, 13)])
def test_no_effect_is_large_enough_for_too_few_seeds(alpha, fewest):
    assert power.fewest_seeds(alpha) == power.seeds_needed(1e6, 1.0, alpha) == fewest
    assert power.smallest_p(fewest) <= alpha < power.smallest_p(fewest - 1)
    assert power.mde80(1.0, fewest - 1, alpha) == math.inf


def test_more_seeds_cannot_make_up_for_a_small_test_set():
    assert power.seeds_needed(0.5, 1.0, test_set_error=0.1) > power.seeds_needed(0.5, 1.0)
    assert power.seeds_needed(0.5, 1.0, test_set_error=0.2) is None
    assert power.seeds_needed(0.0, 1.0) is None


def test_the_bound_on_divergence_agrees_with_scipy():
    assert power.failure_rate_bound(0, 8) == pytest.approx(0.31, abs=0.005)
    for failures in (1, 5, 16):
        expected = stats.binomtest(failures, 16, alternative="less").proportion_ci(0.95).high
        assert power.failure_rate_bound(failures, 16) == pytest.approx(expected)
