"""The registry finds the rule for one of torch's operations and applies it."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from raybench.lanes import compat
from raybench.lanes.compile.arrays import NUMPY_TYPES, Array, RoutineBuilder, Unsupported
from raybench.lanes.ir import REAL, Operation, View, replaced, views_in

BOOL = frozenset({torch.bool})
ANY = frozenset(NUMPY_TYPES)

SHOWN_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "keepdim"}
FOREACH_NAMES = {"scalar": "other", "scalars": "other", "tensors1": "end", "weights": "weight"}

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    """A rule is a function that computes one of torch's operations on arrays. `rule` registers it."""

    function: Callable[..., Any]
    parameters: frozenset[str]
    required: frozenset[str]
    results: frozenset[torch.dtype]


RULES: dict[str, Rule] = {}


def rule(*names: str, results: frozenset[torch.dtype] = REAL) -> Callable[[Function], Function]:
    """Register how operations are computed, where their results have one of some types.

    The function takes the operation's arguments by their names in its schema, with `x` for `self`. It
    returns or yields the results, or takes `out` and fills that. An argument that it does not name must
    have its default value, or torch runs the operation instead.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        required = frozenset(name for name, one in parameters.items() if one.default is one.empty)
        RULES.update(dict.fromkeys(names, Rule(function, frozenset(parameters), required, results)))
        return function

    return register


@cache
def aten(name: str) -> Any:
    packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


@cache
def _schema(name: str) -> tuple[list[str], dict[str, Any]]:
    """The names of an operation's inputs, and their defaults."""
    inputs = [argument for argument in compat.arguments_of(aten(name)) if not argument.is_out]
    return [one.name for one in inputs], {
        one.name: one.default_value for one in inputs if one.has_default_value()
    }


def lower(code: RoutineBuilder, operation: Operation) -> None:
    """Emit an operation's primitives, or raise `Unsupported`."""
    name = operation.name.partition(".")[0]
    if "." not in operation.name:
        _apply(code, name, dict(operation.kwargs), {}, operation.results)
        return
    names, defaults = _schema(operation.name)
    named = {**defaults, **dict(zip(names, operation.args, strict=False))}
    named.update((key, value) for key, value in operation.kwargs if key in names)
    if name.startswith(compat.FOREACH):
        _apply_to_each(code, name.removeprefix(compat.FOREACH), named, defaults, operation.results)
    else:
        _apply(code, name.removesuffix("_"), named, defaults, operation.results)


def _apply_to_each(
    code: RoutineBuilder, name: str, named: dict[str, Any], defaults: dict[str, Any], results: tuple[Any, ...]
) -> None:
    name = {"norm": "linalg_vector_norm"}.get(name, name)
    for position, result in enumerate(named["self"] if name.endswith("_") else results):
        one = {
            FOREACH_NAMES.get(key, key): value[position] if type(value) is tuple else value
            for key, value in named.items()
        }
        _apply(code, name.removesuffix("_"), one, defaults, (result,))


def _apply(
    code: RoutineBuilder, name: str, named: dict[str, Any], defaults: dict[str, Any], results: tuple[Any, ...]
) -> None:
    found = RULES.get(name)
    views = [view for view in results if view is not None]
    if found is None or not all(isinstance(view, View) and view.dtype in found.results for view in views):
        raise Unsupported
    arguments = {}
    for key, value in named.items():
        if (parameter := "x" if key == "self" else key) in found.parameters:
            arguments[parameter] = replaced(value, View, lambda view: Array(code, view))
        elif key not in SHOWN_BY_THE_RESULT and (
            key not in defaults or _plain(defaults[key]) != _plain(value)
        ):
            raise Unsupported
    code.real = _arithmetic_type(views, list(views_in(tuple(named.values()))))
    outs = [view and Array(code, view) for view in results]
    if "out" in found.parameters:
        arguments["out"] = outs[0]
    if not found.required <= arguments.keys():
        raise Unsupported
    values = found.function(**arguments)
    if values is not None:
        for out, value in zip(outs, values if isinstance(values, Iterator) else [values], strict=True):
            if out is not None:
                out.assign(_shaped(value, out))


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _shaped(value: Any, out: Array) -> Any:
    """Rules leave reduced axes in, with length 1."""
    if (
        isinstance(value, Array)
        and value.shape != out.shape
        and math.prod(value.shape) == math.prod(out.shape)
    ):
        return value.reshape(*out.shape)
    return value


def _arithmetic_type(results: list[View], inputs: list[View]) -> torch.dtype:
    """As in torch, a tensor with axes outranks one without."""
    for group in (results, [view for view in inputs if view.shape], inputs):
        types = {view.dtype for view in group}
        if types & REAL:
            return torch.float64 if torch.float64 in types else torch.float32
    return torch.float64 if any(view.dtype == torch.int64 for view in inputs) else torch.float32
