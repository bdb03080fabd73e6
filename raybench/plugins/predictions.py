"""Predictions: what an idea says will show in training, each with the probe that measures it.

A probe is a function of `run`, called on the trained model of either arm. It returns None where the
question has no meaning, as it may on the baseline. With `each_step=True` it is called after every step
instead, and its values form a series; written as a generator, it runs up to its `yield` before the step
and returns its value after it.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from raybench.errors import InputError
from raybench.plugins.description import PredictionDescription

Direction = Literal["up", "down"]

CANCELLING = 10
"""A match whose typical error is this many times its tolerance holds only because the errors cancel."""


@dataclass(frozen=True)
class Prediction:
    name: str
    probe: Callable[[Any], Any]
    _: KW_ONLY
    each_step: bool = False
    reduce: Callable[[np.ndarray], Any] | None = None
    """Applied to the probe's values first, as an array."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not callable(self.probe):
            raise InputError(
                f"rb.{type(self).__name__} takes a name and then a probe, "
                f"but it was given {self.name!r} and {self.probe!r}.",
                'Write it as rb.Bound("the loss stays low", probe, at_most=1.0), the probe being a function.',
            )

    def describe(self) -> PredictionDescription:
        raise NotImplementedError

    def one_number(self, values: np.ndarray) -> float:
        """What is kept of a run's finite values."""
        return float(values.mean())

    def is_empty(self, values: np.ndarray) -> bool:
        """Return whether a run's values satisfy the prediction in a way that says nothing."""
        return False


def _sign(direction: str, down: str, up: str) -> Literal[-1, 1]:
    if direction not in (down, up):
        raise ValueError(f"the direction must be {down!r} or {up!r}, not {direction!r}")
    return -1 if direction == down else 1


def _limit(name: str, value: Any, least: float = -math.inf) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and float(value) >= least):
        wanted = "a finite number" if math.isinf(least) else f"a number of at least {least:g}"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return float(value)


def _series(values: np.ndarray) -> np.ndarray:
    """A row for each point in time, and a column for each quantity."""
    return values.reshape(len(np.atleast_1d(values)), -1)


@dataclass(frozen=True, kw_only=True)
class Bound(Prediction):
    """The value stays within a limit. Of a series, every value must."""

    at_most: float | None = None
    at_least: float | None = None

    def describe(self) -> PredictionDescription:
        if self.at_most is None and self.at_least is None:
            raise ValueError("a Bound needs at_most or at_least")
        low = None if self.at_least is None else _limit("at_least", self.at_least)
        high = (
            None
            if self.at_most is None
            else _limit("at_most", self.at_most, -math.inf if low is None else low)
        )
        return PredictionDescription(self.name, "bound", low, high)

    def one_number(self, values: np.ndarray) -> float:
        too_low = self.at_least is not None and values.min() < self.at_least
        return float(values.min() if too_low or self.at_most is None else values.max())


@dataclass(frozen=True, kw_only=True)
class Monotone(Prediction):
    """A series never moves against `direction` by more than `tolerance`.

    A series that stands still satisfies it, unless the tolerance is negative.
    """

    direction: Direction
    tolerance: float = 0.0

    def describe(self) -> PredictionDescription:
        _sign(self.direction, "down", "up")
        return PredictionDescription(self.name, "monotone", high=_limit("tolerance", self.tolerance))

    def one_number(self, values: np.ndarray) -> float:
        against = -_sign(self.direction, "down", "up") * np.diff(_series(values), axis=0)
        return float(against.max()) if against.size else np.nan

    def is_empty(self, values: np.ndarray) -> bool:
        return not np.diff(_series(values), axis=0).any()


@dataclass(frozen=True, kw_only=True)
class Invariant(Prediction):
    """Every value is `equals`, to within `tolerance`, on every run."""

    tolerance: float
    equals: float = 0.0

    def describe(self) -> PredictionDescription:
        _limit("equals", self.equals)
        return PredictionDescription(self.name, "invariant", high=_limit("tolerance", self.tolerance, 0))

    def one_number(self, values: np.ndarray) -> float:
        return float(np.abs(values - self.equals).max())


@dataclass(frozen=True, kw_only=True)
class Match(Prediction):
    """The probe gives `(observed, predicted)`, and their means agree to within `tolerance`."""

    tolerance: float
    relative: bool = True

    def describe(self) -> PredictionDescription:
        tolerance = _limit("tolerance", self.tolerance, 0)
        return PredictionDescription(self.name, "match", -tolerance, tolerance)

    def _pairs(self, values: np.ndarray) -> np.ndarray:
        pairs = values.swapaxes(0, 1) if self.each_step and values.ndim > 1 else values
        if pairs.shape[:1] != (2,) or (self.each_step and self.reduce is None and values.ndim < 2):
            raise ValueError(f"the probe of {self.name!r} must return (observed, predicted)")
        return pairs.reshape(2, -1)

    def is_empty(self, values: np.ndarray) -> bool:
        """A number that is matched with itself shows nothing, and nor do large errors that cancel."""
        observed, predicted = self._pairs(values)
        error, allowed = (
            observed - predicted,
            self.tolerance * (abs(predicted.mean()) if self.relative else 1),
        )
        if not error.any():
            return bool((observed % 1).any())  # Counts can rightly be equal.
        return bool(abs(error.mean()) <= allowed < np.abs(error).mean() / CANCELLING)

    def one_number(self, values: np.ndarray) -> float:
        observed, predicted = self._pairs(values).mean(axis=1)
        if not self.relative:
            return float(observed - predicted)
        return float((observed - predicted) / abs(predicted)) if predicted else np.nan


@dataclass(frozen=True, kw_only=True)
class Trend(Prediction):
    """A series drifts in `direction`: its least-squares slope has that sign across seeds."""

    direction: Direction

    def describe(self) -> PredictionDescription:
        return PredictionDescription(self.name, "trend", sign=_sign(self.direction, "down", "up"))

    def one_number(self, values: np.ndarray) -> float:
        series = _series(values).mean(axis=1)
        if series.size < 2:
            return np.nan
        position = np.arange(series.size) - (series.size - 1) / 2
        # Shifting by the first value gives a constant series a slope of exactly zero, not rounding noise.
        return float(position @ (series - series[0]) / (position @ position))


@dataclass(frozen=True, kw_only=True)
class Contrast(Prediction):
    """The value (of a series, its mean) is `"lower"` or `"higher"` than on the baseline."""

    direction: Literal["lower", "higher"]

    def describe(self) -> PredictionDescription:
        return PredictionDescription(self.name, "contrast", sign=_sign(self.direction, "lower", "higher"))
