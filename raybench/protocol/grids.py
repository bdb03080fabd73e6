"""The configs in a space: all of a grid, a quasi-random sample, or a finer search around one of them."""

import math
from collections.abc import Iterator
from itertools import count, islice, product
from typing import Any

from raybench.plugins.space import Axis, Config, on_one_scale
from raybench.protocol.plan import Space

SAMPLES_FOR_EACH_RANGE = 4
FEWEST_SAMPLES, MOST_SAMPLES = 16, 64
DRAWS_FOR_EACH_SAMPLE = 50
"""A small space runs out of new points, so sampling gives up after this many draws for each one wanted."""


def grid_size(space: Space) -> int:
    """Return the number of cells in the listed axes, leaving out the ranges."""
    return math.prod(len(axis.values) for axis in space.values() if axis.scale == "grid")


def ranges_in(space: Space) -> int:
    return sum(axis.scale != "grid" for axis in space.values())


def natural_size(space: Space) -> int:
    """Return how many configs a space gets when there is no budget."""
    cells, ranges = grid_size(space), ranges_in(space)
    if not ranges:
        return cells
    return max(cells, min(max(cells * SAMPLES_FOR_EACH_RANGE**ranges, FEWEST_SAMPLES), MOST_SAMPLES))


def first_configs(space: Space, most: int) -> list[Config]:
    """Return the whole grid if it fits, or else a sample. A larger sample begins with a smaller one."""
    if not ranges_in(space) and grid_size(space) <= most:
        return [dict(zip(space, cell, strict=True)) for cell in product(*(a.values for a in space.values()))]
    return list(islice(sample(space, most), most))


def sample(space: Space, wanted: int) -> Iterator[Config]:
    """Yield distinct configs that cover the space evenly, in a fixed order."""
    knobs = sorted(space)
    seen = set()
    for point in islice(_even_points(len(knobs)), DRAWS_FOR_EACH_SAMPLE * wanted):
        cell = tuple(_value_at(space[knob], share) for knob, share in zip(knobs, point, strict=True))
        if (key := repr(cell)) not in seen:
            seen.add(key)
            yield dict(zip(knobs, cell, strict=True))


def around(space: Space, best: Config) -> Space:
    """Return the part of the space that is nearer to `best` than to any other grid point.

    The optimum lies there. A config from further out could only win by the luck of the tuning seeds, and
    would leave the baseline weaker than it was.
    """
    return {
        knob: _between_neighbours(space[knob], value) if knob in space else Axis("grid", (value,))
        for knob, value in best.items()
    }


def rounded(value: float, digits: int = 4) -> float:
    """Round to a number of significant digits, so that a value is easy to read and to type again."""
    return float(f"{value:.{digits}g}")


def _between_neighbours(axis: Axis, best: Any) -> Axis:
    if axis.scale != "grid":
        return axis
    if not on_one_scale(axis.values):
        return Axis("grid", (best,))
    low = max((value for value in axis.values if value < best), default=best)
    high = min((value for value in axis.values if value > best), default=best)
    if low == high:
        return Axis("grid", (best,))
    if all(isinstance(value, int) for value in axis.values):
        return Axis("integer", (), low, high)
    if low > 0:
        return Axis("log", (), rounded(math.sqrt(low * best), 10), rounded(math.sqrt(high * best), 10))
    return Axis("linear", (), (low + best) / 2, (high + best) / 2)


def _value_at(axis: Axis, share: float) -> Any:
    if axis.scale == "grid":
        return axis.values[int(share * len(axis.values))]
    assert axis.low is not None and axis.high is not None
    if axis.scale == "integer":
        return int(axis.low) + int(share * (axis.high - axis.low + 1))
    if axis.scale == "log":
        value = axis.low * (axis.high / axis.low) ** share
    else:
        value = axis.low + share * (axis.high - axis.low)
    # A narrow range, such as 0.999 to 0.9999, needs more digits to keep its points apart.
    narrowness = max(abs(axis.low), abs(axis.high)) / (axis.high - axis.low)
    digits = 4 + max(0, int(math.log10(narrowness)))
    return float(min(max(rounded(value, digits), axis.low), axis.high))


def _even_points(dimensions: int) -> Iterator[list[float]]:
    """Yield a low-discrepancy sequence: the additive recurrence on the generalised golden ratio."""
    ratio = 2.0
    for _ in range(50):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    strides = [ratio ** -(axis + 1) for axis in range(dimensions)]
    for n in count():
        yield [(0.5 + n * stride) % 1 for stride in strides]
