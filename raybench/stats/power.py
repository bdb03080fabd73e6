"""What a number of seeds can show, and how many an effect needs. Differences are taken to be Gaussian."""

import math
from bisect import bisect_left
from functools import cache
from statistics import NormalDist

from raybench import limits
from raybench.stats import signflip
from raybench.stats.blocks import TEST_BLOCKS

POWER = 0.8
MOST_SEEDS = limits.SEEDS.most
_SIMULATED = {6: 1.79, 7: 1.33, 8: 1.19, 9: 1.09, 10: 1.01, 11: 0.94}
"""`mde80` in units of sd(d) at α = 0.05, where the exact test has too few patterns to act like a t-test."""


def smallest_p(n: int) -> float:
    """Return the two-sided p-value of n pairs that all point one way."""
    return min(1.0, 2.0 ** (1 - n))


def fewest_seeds(alpha: float) -> int:
    """Return how many pairs it takes for any result at all to reach `alpha`."""
    return max(1, math.ceil(1 - math.log2(alpha)))


def seeds_ratio(alpha: float, usual: float) -> float:
    """Return how many times as many seeds a test at `alpha` needs, to have the power of one at `usual`."""
    quantile = NormalDist().inv_cdf
    return ((quantile(POWER) - quantile(alpha / 2)) / (quantile(POWER) - quantile(usual / 2))) ** 2


def mde(sd: float, n: int) -> float:
    """Return protocol v1's minimum detectable effect, which a study finds only about half the time."""
    from scipy.special import stdtrit

    return round(float(stdtrit(n - 1, 0.975)), 3) * sd / math.sqrt(n) if n > 1 else math.nan


def mde80(sd: float, n: int, alpha: float = 0.05) -> float:
    """Return the effect that one look at n seeds finds 80% of the time; infinite if they are too few."""
    effect = _standard_mde80(n, alpha)
    return effect * sd if math.isfinite(effect) else math.inf


def seeds_needed(
    effect: float, sd: float, alpha: float = 0.05, test_set_error: float = 0.0, *, paired: bool = True
) -> int | None:
    """Return the fewest seeds at which one look at `alpha` finds `effect` 80% of the time.

    The result is None if `MOST_SEEDS` are too few, as when a fixed test set's own error hides the effect.
    `sd` is that of the differences if the test is `paired`, and otherwise that of one run.
    """

    def enough(n: int) -> bool:
        if paired:
            return detectable(sd, n, alpha, test_set_error) <= abs(effect)
        error = math.hypot(sd * math.sqrt(2 / max(n, 1)), test_set_error)
        freedom = min(2 * n - 2, TEST_BLOCKS - 1 if test_set_error else 2 * n)
        return n > 1 and t_detectable(error, freedom, alpha) <= abs(effect)

    if not effect or not enough(MOST_SEEDS):
        return None
    most = next(2**bits for bits in range(1, 21) if enough(2**bits))
    return bisect_left(range(most + 1), True, lo=most // 2, key=enough)


def detectable(sd: float, n: int, alpha: float = 0.05, test_set_error: float = 0.0) -> float:
    """Return `mde80`, allowing for the standard error of a fixed test set in 20 blocks."""
    plain = mde80(sd, n, alpha)
    if not test_set_error or n < 2:
        return plain
    return max(
        plain, _noncentrality(min(n, TEST_BLOCKS) - 1, alpha) * math.hypot(sd / math.sqrt(n), test_set_error)
    )


def t_detectable(error: float, freedom: int, alpha: float = 0.05) -> float:
    """Return the effect that Student's t-test with this standard error finds 80% of the time."""
    return _noncentrality(freedom, alpha) * error


def failure_rate_bound(failures: int, n: int) -> float:
    """Return the one-sided 95% upper limit on how often a run diverges (Clopper and Pearson)."""
    from scipy.special import betaincinv

    return 1.0 if failures >= n else float(betaincinv(failures + 1, n - failures, 0.95))


@cache
def _standard_mde80(n: int, alpha: float) -> float:
    from scipy.special import ndtri

    if alpha == 0.05 and n in _SIMULATED:
        return _SIMULATED[n]
    k = signflip.rank(min(n, 100), alpha)
    if k == 0 or n < 2:
        return math.inf
    all_agree = float(ndtri(POWER ** (1 / n)))
    if k == 1:
        return all_agree
    # With few patterns in its tail the exact test is weaker than a t-test; the factor is fit to simulations.
    coarseness = 1 + 0.2 / math.sqrt(k) if k < 100 else 1.0
    return min(all_agree, coarseness * _noncentrality(n - 1, alpha) / math.sqrt(n))


@cache
def _noncentrality(freedom: int, alpha: float) -> float:
    from scipy.special import nctdtrinc, stdtrit

    return float(nctdtrinc(freedom, 1 - POWER, -stdtrit(freedom, alpha / 2)))
