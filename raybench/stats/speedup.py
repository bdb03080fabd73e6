"""The length of training at which a baseline matches an idea, with an interval.

The interval holds every length at which the baseline is shown neither to lose nor to win. Between two lengths
that were trained, the curve may have any of a range of shapes.
"""

import math
from collections.abc import Mapping
from itertools import pairwise

from raybench.stats.means import Estimate, NoisyMean

STEEPEST_POWER = 3.0
"""Between two lengths the score is linear in some power of the length, from minus this to plus this."""


def matching_length(leads: Mapping[float, NoisyMean], alpha: float) -> Estimate:
    """Return the length at which the idea's lead over the baseline is zero.

    `leads` has the lead at each length that the baseline was trained for. Lengths are multiples of the usual
    one, which must be among them. Nothing is extrapolated: if the lead never changes sign there is no
    estimate, and an end that the lengths do not enclose is open.

    >>> import numpy as np
    >>> leads = {1.0: NoisyMean(np.array([0.9, 1.0, 1.1])), 2.0: NoisyMean(np.array([-1.1, -1.0, -0.9]))}
    >>> [round(length, 2) for length in matching_length(leads, 0.05)]
    [1.41, 1.14, 1.75]
    """
    lengths = sorted(leads)
    value = None
    if around := crossing(leads):
        before, after = (leads[length].value for length in around)
        value = between(*around, before / (before - after) if before else 0.0)
    low = _end(lengths, leads, 1, alpha, interpolate=value is not None)
    high = _end(lengths[::-1], leads, -1, alpha, interpolate=value is not None)
    return Estimate(value, low, high)


def crossing(leads: Mapping[float, NoisyMean]) -> tuple[float, float] | None:
    """Return the two lengths, the nearest to the usual one, between which the mean lead reaches zero."""
    side = leads[1.0].value
    if not side:
        return 1.0, 1.0
    outward = sorted((length for length in leads if (length - 1) * side >= 0), reverse=side < 0)
    return next(((near, far) for near, far in pairwise(outward) if leads[far].value * side <= 0), None)


def between(start: float, stop: float, share: float, power: float = 0.0) -> float:
    """Return the length at which a score has made a `share` of its move, if it is linear in that power."""
    if share in (0, 1):
        return stop if share else start
    if not power:
        return start * (stop / start) ** share
    return ((1 - share) * start**power + share * stop**power) ** (1 / power)


def interpolation_spread(shorter: float, longer: float) -> float:
    """Return the log of the widest ratio of lengths that the unknown shape alone leaves open."""
    least, most = (between(shorter, longer, 0.5, power) for power in (-STEEPEST_POWER, STEEPEST_POWER))
    return math.log(most / least)


def _end(
    lengths: list[float], leads: Mapping[float, NoisyMean], side: int, alpha: float, *, interpolate: bool
) -> float | None:
    """Walk along the lengths while the lead is shown to have the sign `side`, and return where that ends."""
    from scipy.optimize import brentq

    if leads[lengths[0]].sign(alpha) != side:
        return None
    for shown, doubtful in pairwise(lengths):
        if leads[doubtful].sign(alpha) == side:
            continue
        if not interpolate:
            return shown

        def margin(share: float, ends: tuple[float, float] = (shown, doubtful)) -> float:
            mixed = leads[ends[0]] * (1 - share) + leads[ends[1]] * share
            return (mixed * side).interval(alpha)[0]

        # The margin is concave in the share, so it has one root.
        share = brentq(margin, 0.0, 1.0) if math.isfinite(margin(1.0)) else 0.0
        return between(shown, doubtful, share, -side * STEEPEST_POWER)
    return lengths[-1]
