"""Reads a knob's search as Ray Tune, Optuna or W&B spell it, and refuses what raybench cannot search alike.

None of the three is imported: their objects are known by their modules' names.
"""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

from raybench import limits
from raybench.errors import InputError

Search = tuple[Literal["grid", "log", "linear", "integer"], Any, Any, Any]
"""The scale, the listed values, and the two ends of a range."""

LIBRARIES = ("ray", "optuna", "hyperopt", "scipy", "skopt", "ConfigSpace", "flaml", "nevergrad", "ax")
SPELLINGS = "Write a list, rb.Range(low, high), rb.LogRange(low, high) or rb.IntRange(low, high)."


def is_foreign(search: Any) -> bool:
    """Return whether an object comes from another library for tuning."""
    return type(search).__module__.partition(".")[0] in LIBRARIES


def translated(search: Any, where: str) -> Search:
    """Return what a dict or another library's object stands for. `where` names it in errors."""
    if isinstance(search, Mapping):
        return _from_dict(search, where)
    kind = type(search)
    match kind.__module__.partition(".")[0], kind.__name__:
        case "ray", "Categorical":
            return _listed(search.categories, where)
        case "ray", "Float" | "Integer":
            return _from_tune(search, where)
        case "optuna", "CategoricalDistribution":
            return _listed(search.choices, where)
        case "optuna", _ if hasattr(search, "step"):
            whole = isinstance(search.low, int)
            if search.step is not None and not (whole and search.step == 1):
                return _stepped(search.low, search.high, search.step, where)
            return _range(search.low, search.high, where, whole=whole, log=search.log)
    raise _refusal(where, f"is a {kind.__name__} of {kind.__module__}, which raybench cannot search")


def _from_tune(domain: Any, where: str) -> Search:
    sampler, whole = domain.get_sampler(), type(domain).__name__ == "Integer"
    step = getattr(sampler, "q", None)
    shape = str(sampler if step is None else sampler.get_sampler())
    if shape not in ("Uniform", "LogUniform") or (step and shape != "Uniform"):
        raise _refusal(where, f"is a{' quantized' * bool(step)} {shape}, which raybench cannot search")
    if step is None or (whole and step == 1):
        # Tune leaves out the upper end of whole numbers, unless they come in larger steps.
        return _range(domain.lower, domain.upper - whole, where, whole=whole, log=shape == "LogUniform")
    return _multiples(domain.lower, domain.upper, step, where)


def _from_dict(search: Mapping[Any, Any], where: str) -> Search:
    """A table of functions or classes stands for its names. Any other dict must be W&B's or Tune's."""
    if search and all(map(callable, search.values())):
        return _listed(list(search), where)
    shape, keys = search.get("distribution"), search.keys() - {"distribution"}
    if keys == {"grid_search"} or (keys == {"values"} and shape in (None, "categorical")):
        return _listed(search[min(keys)], where)
    if keys == {"value"} and shape in (None, "constant"):
        return _listed([search["value"]], where)
    if keys == {"min", "max"} and all(isinstance(search[key], Real) for key in keys):
        low, high = search["min"], search["max"]
        shape = shape or ("int_uniform" if isinstance(low, int) and isinstance(high, int) else "uniform")
        if shape in ("uniform", "int_uniform", "log_uniform_values"):
            return _range(low, high, where, whole=shape == "int_uniform", log=shape == "log_uniform_values")
        if shape == "log_uniform":
            cause = "is a log_uniform, whose min and max W&B takes for exponents"
            raise _refusal(
                where, cause, "Give the values themselves, with log_uniform_values or rb.LogRange."
            )
    shown = ", ".join(f"{key!r}: {value!r}" for key, value in search.items())
    fix = f"{SPELLINGS} Knobs cannot be nested. To search a dict's keys, write list(...) around it."
    raise _refusal(where, f"is {{{shown:.100}}}, which raybench cannot search", fix)


def _listed(values: Any, where: str) -> Search:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise _refusal(where, f"has {values!r:.100} in place of a list of values")
    return "grid", values, None, None


def _range(low: Any, high: Any, where: str, *, whole: bool, log: bool) -> Search:
    if low == high:
        return _listed([low], where)
    if whole and log:
        cause = "has whole numbers on a log scale, which raybench cannot sample"
        raise _refusal(where, cause, "List them, as in [16, 32, 64, 128].")
    return "log" if log else "integer" if whole else "linear", (), low, high


def _multiples(low: Any, high: Any, step: Any, where: str) -> Search:
    first = math.ceil(round(low / step, 9))
    return _stepped(type(step)(first * Decimal(str(step))), high, step, where)


def _stepped(low: Any, high: Any, step: Any, where: str) -> Search:
    """List the values from `low` in steps. The grid is never extended past the two ends."""
    count = math.floor(round((high - low) / step, 9)) + 1
    limits.AXIS_VALUES.check(count, where)
    kind = int if isinstance(low, int) and isinstance(step, int) else float
    return "grid", [kind(Decimal(str(low)) + k * Decimal(str(step))) for k in range(count)], low, high


def _refusal(where: str, cause: str, fix: str = SPELLINGS) -> InputError:
    return InputError(f"{where} {cause}.", fix)
