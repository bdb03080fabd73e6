"""Finds the attributes of a track that a knob of the same name sets, and which of them shape its task.

A knob that the data or the scoring depends on cannot be tuned: two of its values are two tasks, whose scores
say nothing of each other. The track's bytecode shows which those are, so a sweep is refused before it trains.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from raybench.builtin_files import PACKAGE, is_engine
from raybench.errors import InputError
from raybench.plugins.bytecode import assigned_to_self, attribute_loads, names_in, nested_code
from raybench.plugins.source import is_local
from raybench.plugins.space import RATES
from raybench.plugins.track import Track

TASK_METHODS = ("__init__", "data", "collate", "counted", "metric", "further_metrics", "summarise")
CHANGE_TRAINING = ("autocast", "compile", "counted", "further_metrics", "loader_workers", "micro_batch_size")
LEAVE_TRAINING_ALONE = ("eval_batch_size", "validate_every")


def budget_in_steps(track: type[Track]) -> int | None:
    """Return the track's own budget in steps, or None if it is in epochs. The latest to be set counts."""
    latest = next(kind for kind in track.__mro__ if {"steps", "epochs"} & vars(kind).keys())
    return None if vars(latest).get("epochs") is not None or keeps_own_steps(track) else track.steps


def keeps_own_steps(track: type[Track]) -> bool:
    """Return whether `steps` means something else to the track, such as the length of its sequences."""
    if track.steps is None or track.epochs is None:
        return False
    sets_both = (vars(kind).get("steps") and vars(kind).get("epochs") for kind in track.__mro__)
    return type(track.steps) is not int or any(sets_both)


def check_own_names(track: type[Track]) -> None:
    """Refuse a track that uses the name of a setting in its own code, where it may mean something else.

    Version 0.1.0 had none of these settings, so its tracks were free to use their names.
    """
    methods = {name for kind in track.__mro__ for name in vars(kind)}
    functions = list(_functions(vars(kind).get(name) for kind in track.__mro__ for name in methods))
    codes = [code for function in functions for code in nested_code(function.__code__)]
    classes = {"cls", "__class__", *(kind.__name__ for kind in track.__mro__)}
    loads = {load for function in functions for load in attribute_loads(function.__code__)}
    texts = {text for code in codes for text in code.co_consts if isinstance(text, str)}
    read = _attributes_read(track, methods) | {name for owner, name in loads if owner in classes}
    read |= texts if any("getattr" in code.co_names for code in codes) else set()
    assigned = {name for code in codes for name in assigned_to_self(code)}
    for name in (*CHANGE_TRAINING, *LEAVE_TRAINING_ALONE):
        value = getattr(track, name)
        is_harmless = value == getattr(Track, name) or (name in LEAVE_TRAINING_ALONE and type(value) is int)
        if name in assigned or (name in read and not is_harmless):
            raise InputError(
                f"{track.__name__} uses `{name}` itself, but raybench gives that name a meaning too.",
                f"If it is your own, rename it, as to `_{name}`. If you mean raybench's, set it in the "
                "class, and have your own code use a constant or a helper of another name.",
            )
    is_searched = "steps" in track.grid and ("steps" in read | texts or ("hp", "steps") in loads)
    is_budget = is_searched or (budget_in_steps(track) and "steps" in read)
    if is_budget and track.epochs is not None and not keeps_own_steps(track):
        raise InputError(
            f"{track.__name__} uses `steps` itself, but raybench would take it for the run's budget.",
            "If it is the budget, set `epochs = None`. If not, rename it, or set `epochs` and `steps` in "
            "one class.",
        )


def settable(track: type[Track]) -> dict[str, Any]:
    """Return the attributes that the track reads and a knob may set, with their defaults."""
    reserved = {*dir(Track), "name", *RATES} - ({"steps"} if track.steps is not None else set())
    methods = {name for kind in track.__mro__ for name in vars(kind)}
    return {
        name: getattr(track, name, None)
        for name in sorted(_attributes_read(track, methods) - reserved)
        if (_is_plain(inspect.getattr_static(track, name)) if hasattr(track, name) else name in track.grid)
        and not name.startswith("_")
    }


def task_knobs(track: type[Track]) -> tuple[str, ...]:
    """Return those of the settable attributes on which the track's data or its scores depend."""
    metrics = list(_functions(vars(kind).get("metric") for kind in track.__mro__))
    # Track's own `metric` is the criterion, and an override may call it.
    reaches_default = all("metric" in names_in(metric.__code__) for metric in metrics)
    methods = [*TASK_METHODS, *["criterion"] * reaches_default]
    return tuple(sorted(_attributes_read(track, methods) & settable(track).keys()))


def with_attributes(track: type[Track], values: Mapping[str, Any]) -> type[Track]:
    """Return the track with other values for some of its attributes."""
    if not values:
        return track
    return type(track.__name__, (track,), {**values, "name": track.name, "__module__": track.__module__})


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _attributes_read(track: type[Track], methods: Iterable[str]) -> set[str]:
    """Follow `methods` through the others that they call, and into any helper that they hand `self` to."""
    read, seen, waiting = set[str](), set[str](), list(methods)
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        for function in _functions(vars(kind).get(name) for kind in track.__mro__):
            loads = attribute_loads(function.__code__)
            own = {attribute for owner, attribute in loads if owner == "self" and attribute}
            if ("self", "") in loads:
                own |= _read_by_helpers(function)
            read |= own
            waiting += own
    return read


def _read_by_helpers(method: FunctionType) -> set[str]:
    """Return what a method, and the functions and classes that it names, read from anything but `self`."""
    read, seen, waiting = set[str](), set[FunctionType](), [method]
    while waiting:
        if (function := waiting.pop()) in seen:
            continue
        seen.add(function)
        modules = (name for name, value in function.__globals__.items() if isinstance(value, ModuleType))
        others = {"self", "hp", "run", *modules}
        read |= {name for owner, name in attribute_loads(function.__code__) if owner not in others}
        names = names_in(function.__code__)
        named = [function.__globals__.get(name) for name in names]
        named += [vars(item).get(name) for item in named if isinstance(item, ModuleType) for name in names]
        members = [member for item in named if isinstance(item, type) for member in vars(item).values()]
        waiting += _functions([*named, *members])
    return read


def _functions(members: Iterable[Any]) -> Iterator[FunctionType]:
    """Yield the user's functions among `members`, from inside any property or decorator."""
    for member in members:
        if isinstance(member, ModuleType):
            continue
        for wrapped in ("fget", "func", "__func__"):
            member = getattr(member, wrapped, member) if hasattr(type(member), "__get__") else member
        function = inspect.unwrap(member) if hasattr(type(member), "__get__") else None
        if isinstance(function, FunctionType) and _is_users(function.__code__.co_filename):
            yield function


@cache
def _is_users(filename: str) -> bool:
    path = Path(filename).resolve()
    return not is_engine(path) if path.is_relative_to(PACKAGE) else is_local(path)
