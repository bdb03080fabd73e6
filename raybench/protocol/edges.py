"""The value that lies one step beyond the edge of a grid."""

import math
import re
from itertools import pairwise
from typing import Any

from raybench.plugins.space import RATES, Axis, on_one_scale
from raybench.protocol.grids import rounded

PROBABILITY_NAME = re.compile(
    r"(^|_)(p|prob|probability|drop|dropout|beta\d?|momentum|ema|smoothing|frac|fraction|share|quantile)($|_)"
)
WIDE_RATIO = 2.5
"""Values this far apart are a search over scale, as of a penalty's weight, and not over a probability."""


def can_extend(knob: str, axis: Axis) -> bool:
    """Return whether a knob's grid may grow, which takes at least three numbers."""
    # A longer run nearly always scores better, so the largest is a budget and not an edge.
    return knob not in ("epochs", "steps") and len(axis.values) >= 3 and on_one_scale(axis.values)


def beyond(knob: str, axis: Axis, value: Any) -> float | int | None:
    """Return the next value outward from an edge, or None if `value` is inside the grid or at a bound."""
    if not can_extend(knob, axis) or value == 0:
        return None
    values = sorted(axis.values)
    if value == values[-1]:
        step = _above(knob, values)
        step = step if axis.high is None else min(step, axis.high)
    elif value == values[0]:
        step = _below(values)
        step = step if axis.low is None else max(step, axis.low)
    else:
        return None
    if all(isinstance(item, int) for item in values):
        step = max(round(step), 1) if value > 0 else round(step)
    else:
        step = float(step)
    outward = step < values[0] or step > values[-1]
    return step if outward and (step > 0 or knob != "lr") else None


def _above(knob: str, values: list[float]) -> float:
    top, second = values[-1], values[-2]
    if top < 0:
        return -_below([-value for value in reversed(values)])
    positive = [value for value in values if value > 0]
    if _evenly_spaced(values) or len(positive) < 2 or values[0] < 0:
        step = rounded(2 * top - second, 10)
    else:
        # The ratio before last, so that 1, 3, 10 goes on to 30.
        lower, upper = positive[-3:][:2]
        step = rounded(top * upper / lower, 3)
    if not _is_probability(knob, values):
        return step
    if top == 1:
        return top
    nearer_one = 1 - rounded((1 - top) * min((1 - top) / (1 - second), 0.5), 3)
    return min(step, rounded(nearer_one, 12))


def _below(values: list[float]) -> float:
    bottom, second, third = values[:3]
    linear = rounded(2 * bottom - second, 10)
    if bottom < 0:
        return linear
    if _evenly_spaced(values) or third - second < second - bottom:
        return linear if linear > 0 else rounded(bottom / 2)
    return rounded(bottom * second / third, 3)


def _evenly_spaced(values: list[float]) -> bool:
    return all(math.isclose(b - a, values[1] - values[0], rel_tol=1e-6) for a, b in pairwise(values))


def _is_probability(knob: str, values: list[float]) -> bool:
    if knob in RATES or values[0] < 0 or values[-1] > 1:
        return False
    positive = [value for value in values if value > 0]
    return bool(PROBABILITY_NAME.search(knob)) or any(b / a < WIDE_RATIO for a, b in pairwise(positive))
