"""Tests of what Student's t-test assumes: that both arms have similar noise, and that no run stands apart."""

import math

import numpy as np

from raybench.stats.unpaired import rounding_variance


def unequal_spread(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the second sample's standard deviation over the first's, and the two-sided p of an F-test."""
    from scipy.special import fdtr

    if min(first.size, second.size) < 2 or not (floor := rounding_variance(np.concatenate([first, second]))):
        return 1.0, 1.0
    with np.errstate(all="ignore"):
        ratio = np.maximum(second.var(ddof=1), floor) / np.maximum(first.var(ddof=1), floor)
    below = float(fdtr(second.size - 1, first.size - 1, ratio))
    return (math.sqrt(ratio), 2 * min(below, 1 - below)) if ratio >= 0 else (1.0, 1.0)


def outlier(scores: np.ndarray) -> tuple[float, float]:
    """Return the score that lies furthest from the mean, and the two-sided p-value of Grubbs's test."""
    from scipy.special import stdtr

    if scores.size < 4 or not (floor := rounding_variance(scores)):
        return math.nan, 1.0
    furthest = int(np.abs(scores - scores.mean()).argmax())
    rest = np.delete(scores, furthest)
    with np.errstate(all="ignore"):
        error = np.sqrt(np.maximum(rest.var(ddof=1), floor) * (1 + 1 / rest.size))
        t = abs(scores[furthest] - rest.mean()) / error
    return float(scores[furthest]), min(1.0, 2 * scores.size * float(stdtr(rest.size - 1, -t)))
