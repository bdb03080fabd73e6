"""Builds the axes of charts, and formats the numbers on them."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from raybench.analysis.sentences import number, shortened

MARGIN = 0.06
MOST_TICKS = 7
TICK_ROOM = 0.14


@dataclass(frozen=True)
class Scale:
    """An axis. `position` maps a value to the range from 0 to 1, and each tick is a position and a text."""

    label: str
    position: Callable[[Any], float]
    ticks: tuple[tuple[float, str], ...]

    def clamped(self, value: Any) -> float:
        """Return a value's position, or the nearer end if the value lies beyond the axis."""
        return min(1.0, max(0.0, self.position(value)))


def number_text(value: float, digits: int = 4) -> str:
    """Format a number to `digits` significant digits, with a true minus sign."""
    return typeset(number(value, digits=digits))


def typeset(text: str) -> str:
    """Give a formatted number a true minus sign and a short exponent."""
    return re.sub(r"e\+?(-?)0?", r"e\1", text).replace("-", "−")


def _continuous(
    label: str, warp: Callable[[float], float], low: float, high: float, ticks: Iterable[tuple[float, str]]
) -> Scale:
    start, span = warp(low), warp(high) - warp(low)

    def position(value: float) -> float:
        return MARGIN + (1 - 2 * MARGIN) * (warp(value) - start) / span

    placed = ((position(value), text) for value, text in ticks)
    return Scale(label, position, tuple(tick for tick in placed if 0 <= tick[0] <= 1))


def linear(label: str, values: Iterable[float], unit: str = "") -> Scale:
    """Return a linear axis that holds these values, with round ticks."""
    # Bounded, so that the span of two huge values stays finite.
    known = [min(1e300, max(-1e300, value)) for value in values]
    low, high = min(known, default=0.0), max(known, default=0.0)
    if high - low <= max(1e-12 * max(abs(low), abs(high)), 1e-290):
        room = abs(low) / 10 if abs(low) > 1e-280 else 1.0
        low, high = low - room, high + room
    decade = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (decade * factor) <= 5.5)
    digits = max(3, math.ceil(math.log10(max(abs(low), abs(high)) / step)) + 1)
    ticks = (k * step for k in range(math.floor(low / step), math.ceil(high / step) + 1))
    return _continuous(label, float, low, high, ((tick, number_text(tick, digits) + unit) for tick in ticks))


def logarithmic(label: str, values: Sequence[float]) -> Scale:
    """Return a logarithmic axis that holds these positive values."""
    low, high = min(values), max(values)
    decades = range(max(-323, math.floor(math.log10(low))), min(307, math.ceil(math.log10(high))) + 1)
    span = math.log10(high) - math.log10(low)
    factors = (1, 2, 5) if span < 1.7 else (1, 3) if span < 3.2 else (1,)
    ticks = [factor * 10.0**k for k in decades[:: math.ceil(len(decades) / MOST_TICKS)] for factor in factors]
    return _continuous(label, math.log10, low, high, ((tick, number_text(tick)) for tick in ticks))


def fitting(label: str, values: Sequence[float], log_beyond: float = 20) -> Scale:
    """Return a logarithmic axis if the values are positive and span `log_beyond` times, or a linear one."""
    if values and min(values) > 0 and max(values) >= log_beyond * min(values):
        return logarithmic(label, values)
    return linear(label, values)


def categories(label: str, names: Sequence[str], most: int = MOST_TICKS, longest: int = 14) -> Scale:
    """Return an axis on which the names are evenly spaced. A name's value is its index."""

    def position(index: float) -> float:
        return (index + 0.5) / max(1, len(names))

    every = math.ceil(len(names) / most) or 1
    ticks = ((position(index), shortened(name, longest)) for index, name in enumerate(names))
    return Scale(label, position, tuple(ticks)[::every])


def gains(values: Iterable[float]) -> Scale:
    """Return an axis of percentages, logarithmic away from zero if a few would squash the rest."""
    known = [0.0, *(min(1e12, max(-1e12, value)) for value in values)]
    sizes = [abs(value) for value in known if abs(value) > 1e-9]
    if not sizes or max(sizes) <= 15 * median(sizes):
        return linear("Gain over the baseline", known, "%")
    first, last = round(math.log10(median(sizes))), math.ceil(math.log10(max(sizes)))
    ticks = [0.0, *(sign * 10.0**k for k in range(first, last + 1) for sign in (-1, 1))]
    scale = _continuous(
        "Gain over the baseline (logarithmic away from 0)",
        lambda value: math.asinh(value / (0.3 * 10.0**first)),
        min(known),
        max(known),
        ((tick, f"{number_text(tick)}%") for tick in ticks),
    )
    spaced: list[tuple[float, str]] = []
    for tick in scale.ticks:
        if all(abs(tick[0] - at) > TICK_ROOM for at, _ in spaced):
            spaced.append(tick)
    return replace(scale, ticks=tuple(sorted(spaced)))
