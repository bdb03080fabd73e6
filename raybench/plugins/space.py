"""Knobs and the values they are searched over."""

import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from raybench import limits
from raybench.errors import InputError
from raybench.plugins.foreign_spaces import SPELLINGS, is_foreign, translated

Config = dict[str, Any]
"""One value for each knob: a number, a string, a bool, None, or a tuple of those."""

RATES = ("lr", "weight_decay")
COUNTS = ("epochs", "batch_size")
SCALES = {"log", "uniform", "loguniform", "log-uniform", "int", "float", "linear"}
"""Beside two numbers, one of these words makes a range in the manner of scikit-optimize."""


@dataclass(frozen=True)
class Axis:
    """One knob's search: listed `values`, or a range from `low` to `high` on a scale.

    On a grid, `low` and `high` are optional bounds that extension never passes.
    """

    scale: Literal["grid", "log", "linear", "integer"]
    values: tuple[Any, ...] = ()
    low: float | None = None
    high: float | None = None


def Grid(values: Iterable[Any], *, low: float | None = None, high: float | None = None) -> Axis:
    """Listed values, never extended below `low` or above `high`."""
    return Axis("grid", tuple(values), low, high)


def Range(low: float, high: float) -> Axis:
    """Any number from `low` to `high`, sampled evenly."""
    return Axis("linear", (), low, high)


def LogRange(low: float, high: float) -> Axis:
    """Any positive number from `low` to `high`, sampled evenly in its logarithm."""
    return Axis("log", (), low, high)


def IntRange(low: int, high: int) -> Axis:
    """Any whole number from `low` to `high`, both included."""
    return Axis("integer", (), low, high)


def canonical(config: Mapping[str, Any]) -> str:
    """The one JSON spelling of a config, as the lake stores it."""
    return json.dumps(config, sort_keys=True, separators=(",", ":"), allow_nan=False)


def parse_config(text: str) -> Config:
    return {knob: _tuples(value) for knob, value in json.loads(text).items()}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_whole_float(value: Any) -> bool:
    """Return whether a value is a float that would read as an integer if it were shown without its point."""
    return isinstance(value, float) and value.is_integer() and abs(value) < 1e4


def distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    """Drop repeated values. Unlike in a Python set, 1, 1.0 and True are three values."""
    return tuple({json.dumps(value): value for value in values}.values())


def on_one_scale(values: Sequence[Any]) -> bool:
    """Return whether a grid's values are numbers that differ in size, and not in type as 1 and 1.0 do."""
    return all(map(is_number, values)) and len(set(values)) == len(values)


def read_space(space: Any, where: str) -> dict[str, Axis]:
    """Validate a `space` or `grid` as a user wrote it. `where` names it in errors."""
    try:
        return _read_space(space, where)
    except InputError as error:
        raise InputError(error.cause, error.fix, code="invalid_space") from None


def _read_space(space: Any, where: str) -> dict[str, Axis]:
    if not isinstance(space, Mapping):
        raise InputError(
            f"{where} is a {type(space).__name__}, not a dict.",
            'Write it as {"knob": [value, value], "other": rb.LogRange(low, high)}.',
        )
    if isinstance(space.get("parameters"), Mapping):
        raise InputError(f"{where} is a whole sweep config of W&B's.", "Give only its `parameters`.")
    for knob in space:
        if not isinstance(knob, str) or not knob.isidentifier():
            raise InputError(
                f"{where} has a knob named {knob!r}, which run.hp cannot hold.",
                "Name knobs as you would Python variables.",
            )
    return {knob: _read_axis(knob, axis, f"{where}[{knob!r}]") for knob, axis in space.items()}


def _read_axis(knob: str, axis: Any, where: str) -> Axis:
    if isinstance(axis, Mapping) or is_foreign(axis):
        scale, listed, low, high = translated(axis, where)
        axis = Axis(scale, _listed(listed, where), low, high)
    elif not isinstance(axis, Axis):
        axis = Grid(_listed(axis, where))
    limits.AXIS_VALUES.check(len(axis.values), where)
    if axis.scale != "grid":
        return _read_range(knob, axis, where)
    if not axis.values:
        raise InputError(f"{where} is an empty grid.", "List at least one value, or remove the knob.")
    values = distinct(_knob_value(knob, value, where) for value in axis.values)
    for bound in (end for end in (axis.low, axis.high) if not isinstance(end, numbers.Real | None)):
        raise InputError(f"{where} has the bound {bound!r}.", "Give numbers for low and high.")
    for value in filter(is_number, values):
        if (axis.low is not None and value < axis.low) or (axis.high is not None and value > axis.high):
            raise InputError(f"{where} lists {value}, outside its own bounds.", "Widen low or high.")
    return Axis("grid", values, axis.low, axis.high)


def _listed(values: Any, where: str) -> tuple[Any, ...]:
    if isinstance(values, set | frozenset):
        values = sorted(values, key=repr)
    if isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0:
        return (values,)
    if isinstance(values, Sized):
        limits.AXIS_VALUES.check(len(values), where)
    listed = tuple(islice(values, limits.AXIS_VALUES.most + 1))
    words = {value.lower().replace("_", "-") for value in listed if isinstance(value, str)}
    if len(listed) == 3 and sum(map(is_number, listed)) == 2 and words & SCALES:
        raise InputError(f"{where} is {values!r}, which would be searched as three values.", SPELLINGS)
    return listed


def _read_range(knob: str, axis: Axis, where: str) -> Axis:
    low, high = (_knob_value(knob, end, where) for end in (axis.low, axis.high))
    if not (is_number(low) and is_number(high) and low < high):
        raise InputError(f"{where} runs from {low!r} to {high!r}.", "Give two numbers, the smaller first.")
    if axis.scale == "log" and low <= 0:
        raise InputError(f"{where} is a log range from {low}.", "Start above zero, or use rb.Range.")
    if axis.scale == "integer" and (low != int(low) or high != int(high)):
        raise InputError(f"{where} is an integer range from {low} to {high}.", "Give whole numbers.")
    if knob in COUNTS and axis.scale != "integer":
        raise InputError(f"{where} would take fractions.", "Use rb.IntRange or a list.")
    return Axis(axis.scale, (), low, high)


def _knob_value(knob: str, value: Any, where: str) -> Any:
    value = _plain(value, where)
    if knob in RATES:
        if not is_number(value) or value < 0 or (knob == "lr" and value == 0):
            least = "above zero" if knob == "lr" else "of zero or more"
            raise InputError(f"{where} has the value {value!r}.", f"Give numbers {least}.")
        return float(value)
    if knob in COUNTS:
        if not is_number(value) or value < 1 or value != int(value):
            raise InputError(f"{where} has the value {value!r}.", "Give whole numbers of 1 or more.")
        return int(value)
    return value


def _plain(value: Any, where: str) -> Any:
    if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        value = value.item()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return tuple(_plain(item, where) for item in value)
    raise InputError(
        f"{where} has the value {value!r}, which cannot be stored.",
        "Use finite numbers, strings, bools, None or tuples, and map a name to an object inside the hook.",
    )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
