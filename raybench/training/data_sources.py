"""Notices an idea that takes labelled data from the track by any way but `run.train`.

The track's `data` method, the functions that it calls and the attributes in which it leaves held-out rows are
watched. A use of one is noted on the run, unless the track itself is at work.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from raybench.plugins.bytecode import names_in
from raybench.plugins.data import Data, Split
from raybench.plugins.locations import is_users
from raybench.plugins.streamed import StreamedSplit
from raybench.plugins.track import Track
from raybench.training.independence import replace_functions
from raybench.training.state import is_users_class, is_users_module
from raybench.training.work import Work

TRACKS_OWN_WORK = frozenset(
    [
        "model",
        "collate",
        "criterion",
        "metric",
        "further_metrics",
        "counted",
        "summarise",
        "optimizer",
        "lr_scale",
    ]
)
"""The methods of a track that may use its data. `forward` is not one, since it runs the idea's model."""


def watch_functions(track: type[Track], modules: Sequence[ModuleType]) -> None:
    """Watch the track's `data` and all that it calls, in every copy of their modules."""
    places = _called_by_data(track)

    def replacement(value: Any) -> Callable[..., Any] | None:
        if type(value) is not FunctionType or "is_watched" in vars(value):
            return None
        return _watched(value) if _place_of(value) in places else None

    replace_functions(modules, replacement)


def watch_attributes(track: Track, data: Sequence[Any], splits: Sequence[Split]) -> None:
    """Watch each attribute in which `data` left a held-out split, or the whole set that it was cut from."""
    held_out = {_memory_of(array) for source in data[1:] for array in _arrays_in(source)}
    total = sum(map(_known_size, splits))
    for name, value in vars(track).items():
        if any(_memory_of(array) in held_out or _rows(array) == total for array in _arrays_in(value)):
            setattr(type(track), name, _WatchedAttribute(name))


class _WatchedAttribute:
    """A descriptor that keeps its value on the instance, as usual, and notes each time that it is read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, track: Track | None, kind: type) -> Any:
        if track is None or self._name not in vars(track):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        _note(f"run.track.{self._name}")
        return vars(track)[self._name]

    def __set__(self, track: Track, value: Any) -> None:
        vars(track)[self._name] = value


def _place_of(function: Any) -> tuple[str, int] | None:
    """Return where a user's function is written. A file may be imported twice, under two names."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if isinstance(code, CodeType) and is_users(code.co_filename):
        return code.co_filename, code.co_firstlineno
    return None


def _called_by_data(track: type[Track]) -> set[tuple[str, int] | None]:
    """Follow the names in `data` to the user's functions, the track's methods and the makers of datasets."""
    places: set[tuple[str, int] | None] = {None}
    waiting = [vars(kind).get("data") for kind in track.__mro__]
    while waiting:
        found: Any = waiting.pop()
        if isinstance(found, type):
            found = vars(found).get("__init__") if is_users_class(found) and _is_dataset(found) else None
        found = found.__func__ if type(found) in (staticmethod, classmethod) else found
        if type(found) is not FunctionType or _place_of(found) in places:
            continue
        places.add(_place_of(found))
        function = inspect.unwrap(found)
        names = names_in(function.__code__)
        modules = [value for name in names if is_users_module(value := function.__globals__.get(name))]
        scopes = [function.__globals__, *map(vars, (*modules, *track.__mro__))]
        waiting += [scope.get(name) for scope in scopes for name in names if name not in TRACKS_OWN_WORK]
    return places - {None}


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        given, result = (args[1:], args[0]) if function.__name__ == "__init__" else (args, made)
        # A function that is given arrays only transforms them, as a standardiser does.
        work = Work.current
        numbers = [argument for argument in (*given, *kwargs.values()) if type(argument) is int]
        if (
            work
            and not _arrays_in((given, kwargs))
            and _is_labelled(result, _known_size(work.run.train), numbers)
        ):
            _note(f"{name}()")
        return made

    vars(watched)["is_watched"] = True
    return watched


def _is_labelled(value: Any, training_examples: int, numbers: Sequence[int]) -> bool:
    """Return whether it is a dataset, inputs beside their targets, or a series that could hold both.

    `numbers` are the call's whole-number arguments. Two vectors of any other length may be a mean and a
    spread, and an object with a length may be a vocabulary.
    """
    found = _arrays_in(value)
    arrays = [array for array in found if isinstance(array, Tensor | np.ndarray) and _rows(array)]
    if isinstance(value, Data) or any(
        isinstance(x, Dataset | list) or "Data" in type(x).__name__ for x in found
    ):
        return True
    lengths = [len(array) for array in arrays]
    paired = [array for array in arrays if lengths.count(len(array)) > 1]
    return any(length > training_examples for length in lengths) or any(
        array.ndim > 1 or len(array) in (*numbers, training_examples) for array in paired
    )


def _note(source: str) -> None:
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") in (Split.__module__, StreamedSplit.__module__):
            return
        if frame.f_code.co_name in TRACKS_OWN_WORK and isinstance(frame.f_locals.get("self"), Track):
            return
        frame = frame.f_back
    if Work.current:
        Work.current.data_sources.add(source)


def _is_dataset(kind: type) -> bool:
    plain = issubclass(kind, Tensor | np.ndarray | Mapping | tuple | list | str | bytes | range | Split)
    return issubclass(kind, Dataset) or (
        not plain and hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    )


def _arrays_in(value: Any, depth: int = 3) -> list[Any]:
    """Return the tensors, arrays and datasets in a nesting. A long list is itself a dataset."""
    kind = type(value)
    if issubclass(kind, Tensor | np.ndarray) or (_is_dataset(kind) and not hasattr(kind, "forward")):
        return [value]
    if not (depth and issubclass(kind, dict | tuple | list)):
        return []
    items = list(value.values()) if issubclass(kind, dict) else value
    if kind is list and len(items) > 8 and isinstance(items[0], tuple | dict):
        return [value]
    return [array for item in items[:64] for array in _arrays_in(item, depth - 1)]


def _known_size(split: Split) -> int:
    return sys.maxsize if isinstance(split, StreamedSplit) else len(split)


def _rows(array: Any) -> int:
    try:
        return len(array)
    except TypeError:
        return 0


def _memory_of(array: Any) -> int:
    if type(array) is Tensor and not array.is_sparse and array.numel():
        return array.untyped_storage().data_ptr()
    return id(array.base if isinstance(array, np.ndarray) and array.base is not None else array)
