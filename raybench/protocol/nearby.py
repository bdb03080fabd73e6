"""Tuning that starts from the best config of a similar task: another length, or the rung below."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from raybench.plugins.space import Axis, Config, canonical, on_one_scale
from raybench.protocol.edges import beyond, can_extend
from raybench.protocol.grids import rounded
from raybench.protocol.needs import Asking, Need
from raybench.protocol.outcome import Role, Tuning
from raybench.protocol.plan import Space

MOST_MOVES = 4
MOST_EXTENSIONS = 32


def narrowed(space: Space, best: Config) -> Space:
    """Cut each grid of numbers down to the three values around `best`. Choices and ranges stay whole."""
    return {
        knob: replace(axis, values=_three_around(knob, axis, best[knob])) if can_extend(knob, axis) else axis
        for knob, axis in space.items()
    }


def climb(role: Role, space: Space, start: Config, seeds: range, lower_is_better: bool) -> Asking[Tuning]:
    """Move the knobs of `space` from `start`, one grid step at a time, while the score gets better."""
    tried: dict[str, tuple[Config, tuple[float | None, ...]]] = {}

    def rank(key: str) -> tuple[int, float]:
        finite = [score for score in tried[key][1] if score is not None]
        return -len(finite), sum(finite) * (1 if lower_is_better else -1)

    best = start
    for _ in range(MOST_MOVES if seeds else 0):
        moves = [{**best, knob: v} for knob, axis in space.items() for v in _steps(knob, axis, best[knob])]
        new = {key: config for config in (best, *moves) if (key := canonical(config)) not in tried}
        if not (moves and new):
            break
        answers = yield [Need(role, "tune", config, seeds) for config in new.values()]
        for (key, config), scores in zip(new.items(), answers, strict=True):
            tried[key] = config, tuple(scores.metrics)
        best = tried[min(tried, key=rank)][0]
    configs, scored = zip(*tried.values(), strict=True) if tried else ((start,), ((),))
    return Tuning(configs, best, scores=scored)


def _steps(knob: str, axis: Axis, value: Any) -> Iterable[Any]:
    """Return the neighbours of a value. A range counts as a grid of five, and a choice is left alone."""
    if axis.scale != "grid":
        assert axis.low is not None and axis.high is not None
        low, high = axis.low, axis.high
        if axis.scale == "log":
            moved = [value * (high / low) ** quarter for quarter in (-0.25, 0.25)]
        else:
            moved = [value + (high - low) * quarter for quarter in (-0.25, 0.25)]
        return [min(max(round(v) if axis.scale == "integer" else rounded(v), low), high) for v in moved]
    if not on_one_scale(axis.values):
        return []
    values = _three_around(knob, axis, value)
    return [*[v for v in values if v < value][-1:], *[v for v in values if v > value][:1]]


def _three_around(knob: str, axis: Axis, value: float) -> tuple[Any, ...]:
    """Return the grid value nearest to `value` and its two neighbours, growing the grid to reach them."""
    values = sorted(axis.values)
    for _ in range(MOST_EXTENSIONS):
        edge = values[0] if value <= values[0] else values[-1] if value >= values[-1] else None
        if edge is None or (step := beyond(knob, replace(axis, values=tuple(values)), edge)) is None:
            break
        values = sorted([*values, step])
    nearest = min(range(len(values)), key=lambda position: abs(values[position] - value))
    first = max(0, min(nearest - 1, len(values) - 3))
    return tuple(values[first : first + 3])
