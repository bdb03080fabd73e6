"""A pattern search between the grid points that surround an arm's best config.

A grid can straddle the best rate or decay. The other arm may then win only because its own grid happens to
fall nearer the optimum, as it does when an idea rescales the weights.
"""

import math
from collections.abc import Mapping

import numpy as np

from raybench.plugins.space import Axis, Config, on_one_scale
from raybench.protocol.grids import rounded
from raybench.protocol.needs import Asking
from raybench.protocol.tuning import Search, Tried

ROUNDS = 2
STEP = 0.5
"""The length of a step, in grid spacings."""
RANGE_SPACINGS = 4
"""A range is treated as a grid with this many spacings."""


class GridPositions:
    """Converts between a knob's values and positions on its grid, where the k-th value is at position k."""

    def __init__(self, axis: Axis) -> None:
        self._values = sorted(set(axis.values))
        if axis.low is not None and axis.high is not None and axis.scale != "grid":
            spaced = np.geomspace if axis.scale == "log" else np.linspace
            inner = spaced(axis.low, axis.high, RANGE_SPACINGS + 1)[1:-1]
            self._values = [float(axis.low), *(rounded(value, 10) for value in inner), float(axis.high)]
        self._linear = axis.scale == "linear"

    def moved(self, value: float, spacings: float) -> float:
        """Return the value that lies a number of grid spacings away, but never outside the grid."""
        last = len(self._values) - 1
        position = round(min(max(self._position(value) + spacings, 0), last), 3)
        if position == int(position):
            return self._values[int(position)]
        low, high = self._values[int(position) : int(position) + 2]
        share = position % 1
        found = low * (high / low) ** share if self._is_log(low) else low + share * (high - low)
        # Enough digits to tell the value from the nearer of its two grid points.
        return round(found, 2 - math.floor(math.log10(min(found - low, high - found))))

    def _position(self, value: float) -> float:
        below = min(max(int(np.searchsorted(self._values, value)) - 1, 0), len(self._values) - 2)
        low, high = self._values[below : below + 2]
        if self._is_log(low) and value > 0:
            return below + math.log(value / low) / math.log(high / low)
        return below + (value - low) / (high - low)

    def _is_log(self, low: float) -> bool:
        return low > 0 and not self._linear


def is_continuous(axis: Axis) -> bool:
    """Return whether a knob is searched over real numbers, so that it has values between those listed."""
    if axis.scale != "grid":
        return axis.scale != "integer"
    real = on_one_scale(axis.values) and any(isinstance(value, float) for value in axis.values)
    return real and len(set(axis.values)) > 1


def most_nearby(space: Mapping[str, Axis]) -> int:
    """Return the largest number of configs that `search_nearby` can score."""
    knobs = sum(map(is_continuous, space.values()))
    return ROUNDS * (2 * knobs + 1) if knobs else 0


def search_nearby(search: Search, space: Mapping[str, Axis]) -> Asking[list[Tried]]:
    """Score configs around the search's best, along each continuous knob of `space`, and return them all.

    A round tries half a grid spacing down and up on each knob, and then the best move on every knob at once.
    If a single step beat the centre, another round starts from the best config so far.
    """
    scales = {knob: GridPositions(axis) for knob, axis in space.items() if is_continuous(axis)}
    centre, scored = search.best, []

    def moved(spacings: Mapping[str, float]) -> Config:
        values = {knob: scales[knob].moved(centre.config[knob], by) for knob, by in spacings.items() if by}
        return {**centre.config, **values}

    for _ in range(ROUNDS if scales else 0):
        steps = yield from search.score(moved({knob: by}) for knob in scales for by in (-STEP, STEP))
        moves = (_best_move(down, centre, up) for down, up in zip(steps[::2], steps[1::2], strict=True))
        scored += steps + (yield from search.score([moved(dict(zip(scales, moves, strict=True)))]))
        if all(step.rank >= centre.rank for step in steps):
            break
        centre = min(scored, key=lambda tried: tried.rank)
    return scored


def _best_move(down: Tried, centre: Tried, up: Tried) -> float:
    """Return the step to a better neighbour, or else to the vertex of the parabola through all three."""
    if min(down.rank, up.rank) < centre.rank:
        return -STEP if down.rank < up.rank else STEP
    below, above = (side.rank[1] - centre.rank[1] for side in (down, up))
    comparable = down.rank[0] == centre.rank[0] == up.rank[0] and 0 < below + above < math.inf
    return STEP / 2 * (below - above) / (below + above) if comparable else 0.0
