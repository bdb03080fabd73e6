"""The mean of several tracks' gains, with one interval for those tracks and one for tasks like them."""

import math
from collections.abc import Sequence

import numpy as np

from raybench.stats.means import NoisyMean, weighted_sum


def mean_gain(gains: Sequence[NoisyMean]) -> NoisyMean:
    """Return the mean over these tracks, each with the same weight.

    It is taken seed by seed, so its interval holds even if a seed that is lucky on one track is on all.
    """
    return weighted_sum(gains, [1 / len(gains)] * len(gains))


def population_interval(gains: Sequence[NoisyMean], alpha: float) -> tuple[float, float]:
    """Return the interval of the mean gain over all the tasks of which these are a random sample.

    Its error is the spread between the tracks, plus the covariance that shared seeds give them, which that
    spread cannot show. This is Obuchowski and Rockette's variance, on one degree of freedom fewer than there
    are tracks. The interval is never narrower than that for the tracks themselves.
    """
    from scipy.special import stdtrit

    count, mean = len(gains), mean_gain(gains)
    covariances = np.cov([gain.per_seed for gain in gains]) / mean.per_seed.size
    shared = (covariances.sum() - covariances.trace()) / (count * (count - 1))
    variance = np.var([gain.value for gain in gains], ddof=1) / count + max(shared, 0.0)
    reach = -float(stdtrit(count - 1, alpha / 2)) * math.sqrt(variance)
    low, high = mean.interval(alpha)
    return min(low, mean.value - reach), max(high, mean.value + reach)
