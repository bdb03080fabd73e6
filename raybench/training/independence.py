"""Keeps the runs of one process independent: each finds its plug-ins as a new process would."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import torch

from raybench.errors import InputError
from raybench.plugins.description import Code
from raybench.plugins.snapshot import import_snapshot
from raybench.plugins.streams import global_states
from raybench.plugins.track import Track
from raybench.training.state import SavedState

COPIED_BYTES = 64 << 20
"""The most that is copied of the arrays that modules make at import. Weights are always copied."""

_CACHED_FUNCTION = type(cache(print))
_CONSTANTS = (type(None), int, float, str, bytes, type, PurePath, torch.dtype, torch.device)

Entries = dict[Any, tuple[Any, SavedState]]


class SharedState:
    """What the runs of an arm could pass to each other: its modules' globals, its classes and its caches.

    Make one as soon as the plug-ins are imported. `prepare` may change the modules before they are saved.
    `classes` are restored too, since no module holds the class of a stack or of a track with data knobs set.
    """

    def __init__(
        self,
        codes: Sequence[Code],
        prepare: Callable[[list[ModuleType]], None] = lambda modules: None,
        classes: Sequence[type] = (),
    ) -> None:
        names = {name for code in codes for name in code.modules}
        self._imported_later = names - sys.modules.keys()
        local = [sys.modules[name] for name in sorted(names - self._imported_later)]
        self.modules = list(dict.fromkeys([*map(import_snapshot, codes), *local]))
        replace_functions(self.modules, lambda found: _resettable(found) if _is_cached(found) else None)
        prepare(self.modules)
        self._caches: list[Entries] = [
            found.lasting.entries for *_, found in bindings(self.modules) if _is_resettable(found)
        ]
        self._at_import = SavedState([*self.modules, Track, *classes], budget=COPIED_BYTES)

    def reset(self) -> None:
        """Undo all that has happened to the modules since they were imported."""
        for name in self._imported_later:
            sys.modules.pop(name, None)
        for entries in self._caches:
            for key in [key for key, (_, state) in entries.items() if not state.restore()]:
                del entries[key]
        if not self._at_import.restore():
            raise InputError(
                "A run changed, in place, a large array that its module made at import, "
                "so later runs would depend on it.",
                "Work on a copy, or return the array from a function with @functools.cache.",
            )


_OF_TRAINERS: dict[ModuleType, SharedState] = {}


def reset_trainer(code: Code) -> None:
    """Put a trainer's modules back as they were imported. The first call saves them, so make it early."""
    module = import_snapshot(code)
    if module in _OF_TRAINERS:
        _OF_TRAINERS[module].reset()
    else:
        _OF_TRAINERS[module] = SharedState([code])


def bindings(modules: Sequence[ModuleType]) -> Iterator[tuple[Any, str, Any]]:
    """Yield the owner, name and value of each global of these modules and each member of their classes."""
    names = {module.__name__ for module in modules}
    for module in modules:
        for name, value in list(vars(module).items()):
            yield module, name, value
            if issubclass(type(value), type) and value.__module__ in names:
                for member, held in list(vars(value).items()):
                    yield value, member, held.__func__ if type(held) in (staticmethod, classmethod) else held


def replace_functions(modules: Sequence[ModuleType], replacement: Callable[[Any], Any]) -> None:
    """Replace each value for which `replacement` gives another, under all of its names in these modules."""
    made: dict[int, tuple[Any, Any]] = {}
    for owner, name, value in list(bindings(modules)):
        if id(value) not in made:
            made[id(value)] = value, replacement(value)
        if new := made[id(value)][1]:
            held = type(vars(owner)[name])
            setattr(owner, name, held(new) if held in (staticmethod, classmethod) else new)


class _Lasting:
    """The results that a cached function keeps from run to run. A `SavedState` does not look inside."""

    def __init__(self) -> None:
        self.entries: Entries = {}


def _is_cached(value: Any) -> bool:
    """One that was called at import is left alone, since globals may hold the objects that it returned."""
    return type(value) is _CACHED_FUNCTION and not value.cache_info().currsize


def _is_resettable(value: Any) -> bool:
    return type(value) is FunctionType and isinstance(vars(value).get("lasting"), _Lasting)


def _resettable(original: Any) -> Callable[..., Any]:
    """Rebuild a function of `functools.cache` or `lru_cache`, so that no result depends on an earlier run.

    A result lasts if it was made from constants without a random draw, and its state is then restored before
    each run. Any other goes into `passing`, which is reset like a global.
    """
    function, settings = original.__wrapped__, original.cache_parameters()
    lasting, passing = _Lasting(), dict[Any, Any]()

    @wraps(function)
    def cached(*args: Any, **kwargs: Any) -> Any:
        key = (args, tuple(kwargs.items()), tuple(map(type, args)) if settings["typed"] else ())
        if key in passing:
            return passing[key]
        if key in lasting.entries:
            return lasting.entries[key][0]
        before = global_states()
        value = function(*args, **kwargs)
        if _is_constant(key) and global_states() == before:
            lasting.entries[key] = value, SavedState([value])
        else:
            passing[key] = value
        for held in (lasting.entries, passing):
            if settings["maxsize"] is not None and len(held) > settings["maxsize"]:
                del held[next(iter(held))]
        return value

    def cache_clear() -> None:
        lasting.entries.clear()
        passing.clear()

    vars(cached).update(
        lasting=lasting,
        passing=passing,
        cache_clear=cache_clear,
        cache_info=original.cache_info,
        cache_parameters=original.cache_parameters,
    )
    return cached


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else issubclass(type(value), _CONSTANTS)
