"""Saves the Python state that can be reached from some objects, and puts it back in place.

This one mechanism keeps runs independent, keeps a track's scoring out of an idea's reach, and keeps an
evaluation from changing its run. It restores users' objects, containers, modules, tensors and arrays. Inside
the objects of other packages, which may hold locks and connections, it restores only random generators.
"""

import copy
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from raybench.plugins.base import PluginBase
from raybench.plugins.bytecode import names_in
from raybench.plugins.data import Split
from raybench.plugins.locations import is_users
from raybench.plugins.run import Knobs, Run
from raybench.plugins.trainer import Trainer
from raybench.training import torch_compat

SAMPLED_VALUES = 4096
"""A tensor that is not copied is watched through about this many of its values."""
MOST_ITEMS, ITEMS_OF_A_LARGER_ONE = 2000, 16
"""A longer container is taken for data. Its items are restored, but only the first few are looked into."""
FOREIGN_DEPTH = 5
"""How far to look for random generators inside another package's objects."""

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device})
_RESTORED_WHOLE = (nn.Module, Dataset, SimpleNamespace, PluginBase, Trainer, Run, Knobs, Split)
_ABSENT = object()


class _Place(NamedTuple):
    """Somewhere that a value is kept: how to read it, to tell whether it still holds one, and to write it."""

    read: Callable[[], Any]
    holds: Callable[[Any], bool]
    write: Callable[[Any], Any] | None
    kind: Literal["object", "tensor", "generator"] = "object"


class SavedState:
    """The state that can be reached from `roots`, without passing through any of `skip`.

    `tensors` says which tensors and arrays are included: all, those that take no gradient, or none. Weights
    and small tensors are copied, and others until the copies take `budget` bytes. The rest are only watched.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        *,
        skip: Iterable[Any] = (),
        tensors: Literal["all", "untrained", "none"] = "all",
        budget: float = 0,
    ) -> None:
        walk = _Walk(skip, tensors, budget)
        walk.through(roots)
        self._saved = [(place, place.read()) for place in walk.places]

    def restore(self) -> bool:
        """Undo every change. Return False if a tensor has changed that was too large to copy."""
        changed = self._changed()
        for place, value in changed:
            if place.write:
                place.write(value)
        return all(place.write for place, _ in changed)

    def overwrite(self) -> None:
        """Restore as `restore` does, but write each tensor without looking at it, which lanes can record."""
        for place, value in self._saved:
            if place.write and (place.kind == "tensor" or not place.holds(value)):
                place.write(value)

    def restore_generators(self) -> None:
        """Undo only the draws from random generators."""
        for place, value in self._saved:
            if place.write and place.kind == "generator":
                place.write(value)

    def has_changed_tensor(self) -> bool:
        """Return whether a tensor or an array was changed in place."""
        return any(place.kind == "tensor" for place, _ in self._changed())

    @contextmanager
    def rewound(self) -> Iterator[bool]:
        """Undo every change for a while, and then make it again. It yields what `restore` returns."""
        changed = self._changed()
        writes = [(place.write, then, place.read()) for place, then in changed if place.write]
        for write, then, _ in writes:
            write(then)
        try:
            yield len(writes) == len(changed)
        finally:
            for write, _, now in writes:
                write(now)

    def _changed(self) -> list[tuple[_Place, Any]]:
        return [(place, value) for place, value in self._saved if not place.holds(value)]


def generators_in(roots: Iterable[Any]) -> list[Any]:
    """Return the random generators that can be reached from `roots`, in the same order in every process."""
    walk = _Walk((), "none", 0)
    walk.through(roots)
    return walk.generators


def is_users_module(module: Any) -> bool:
    """Return whether a module is a plug-in's own or a local one."""
    return isinstance(module, ModuleType) and is_users(vars(module).get("__file__") or "<none>")


def is_users_class(kind: type) -> bool:
    """Return whether a class was defined in a plug-in's own module or in a local one."""
    return is_users_module(sys.modules.get(kind.__module__))


def is_restored(kind: type) -> bool:
    """Return whether the attributes of this class's instances are restored."""
    # These names pick out optimizers, schedulers and scikit-learn's estimators.
    learns = hasattr(kind, "state_dict") or hasattr(kind, "fit") or hasattr(kind, "param_groups")
    return learns or issubclass(kind, _RESTORED_WHOLE) or is_users_class(kind)


class _Walk:
    """A search of the object graph, which lists each place that it finds."""

    def __init__(self, skip: Iterable[Any], tensors: str, budget: float) -> None:
        self.places: list[_Place] = []
        self.generators: list[Any] = []
        self._seen: dict[Any, Any] = {id(item): item for item in skip}
        self._tensors = tensors
        self._budget = budget

    def through(self, roots: Iterable[Any]) -> None:
        # Foreign objects wait until last, so that whatever a user's object also holds is restored whole.
        own, foreign = deque(roots), deque[tuple[Any, int]]()
        while own or foreign:
            item, depth = (own.popleft(), 0) if own else foreign.popleft()
            if type(item) in _ATOMS or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            inside, owned = self._visit(item, owned=not depth)
            if owned:
                own.extend(inside)
            elif depth < FOREIGN_DEPTH:
                foreign.extend((child, depth + 1) for child in inside)

    def _visit(self, item: Any, owned: bool) -> tuple[Iterable[Any], bool]:
        """List the places of one object. Return what it holds, and whether that is the user's own."""
        kind = type(item)
        if issubclass(kind, Tensor | np.ndarray):
            return self._array(item) if owned else (), True
        if generator := generator_place(item):
            self.places.append(generator)
            self.generators.append(item)
            return (), True
        if issubclass(kind, dict | list | deque | set | tuple | frozenset):
            if owned and not issubclass(kind, tuple | frozenset):
                self.places.append(_container_place(item))
            inside = item.values() if issubclass(kind, dict) else item
            count = len(item) if len(item) <= MOST_ITEMS else ITEMS_OF_A_LARGER_ONE
            return [child for child, _ in zip(inside, range(count), strict=False)], owned
        if issubclass(kind, ModuleType):
            if not is_users_module(item):
                return (), True
            self.places.append(_container_place(vars(item)))
            return [value for name, value in vars(item).items() if not name.startswith("__")], True
        if issubclass(kind, type):
            if not (is_users_class(item) or issubclass(item, PluginBase)):
                return (), True
            self.places.append(_class_place(item))
            return [*item.__bases__, *(vars(item).values() if is_users_class(item) else ())], True
        if kind is FunctionType:
            return self._function(item), True
        if kind is CellType:
            self.places.append(_attribute_place(item, "cell_contents"))
            return [self.places[-1].read()], True
        if kind in (MethodType, staticmethod, classmethod, property, partial):
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            return [getattr(item, name, None) for name in parts], owned
        return self._instance(item)

    def _function(self, function: FunctionType) -> list[Any]:
        if not is_users(function.__code__.co_filename):
            return [vars(function)] if "__wrapped__" in vars(function) else []
        inside = [
            vars(function),
            function.__defaults__,
            function.__kwdefaults__,
            *(function.__closure__ or ()),
        ]
        scope = function.__globals__
        for name in names_in(function.__code__):
            if name in scope and (id(scope), name) not in self._seen:
                self._seen[id(scope), name] = scope
                self.places.append(_global_place(scope, name))
                inside.append(scope[name])
        return inside

    def _instance(self, item: Any) -> tuple[list[Any], bool]:
        kind = type(item)
        owned = is_restored(kind)
        if not owned and str(kind.__module__).startswith("raybench."):
            return [], True
        try:
            attributes = object.__getattribute__(item, "__dict__")
        except AttributeError:
            attributes = {}
        if not owned:
            return list(attributes.values()), False
        slots = [_attribute_place(item, name) for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
        self.places += slots
        return [attributes, kind, *(slot.read() for slot in slots)], True

    def _array(self, array: Any) -> list[Any]:
        is_tensor = isinstance(array, Tensor)
        trained = is_tensor and array.requires_grad
        if self._tensors == "none" or (trained and self._tensors == "untrained") or not _is_plain(array):
            return []
        copied = trained or math.prod(array.shape) <= SAMPLED_VALUES
        if not copied and array.nbytes <= self._budget:
            copied, self._budget = True, self._budget - array.nbytes
        if not copied:
            self.places.append(_watched_place(array))
        else:
            self.places.append(_tensor_place(array) if is_tensor else _array_place(array))
        return [array.grad] if is_tensor and array.is_leaf else []


def _is_plain(array: Any) -> bool:
    """Return whether it is dense and can be written to, which an expanded tensor cannot."""
    if isinstance(array, np.ndarray):
        return type(array) is np.ndarray and array.flags.writeable and array.dtype.kind in "fiubc"
    return (
        type(array) in (Tensor, nn.Parameter)
        and array.layout is torch.strided
        and not (array.is_nested or array.is_meta or array.is_quantized)
        and all(stride or size == 1 for size, stride in zip(array.shape, array.stride(), strict=True))
    )


def _same_items(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _container_place(held: Any) -> _Place:
    if isinstance(held, dict):
        return _Place(
            lambda: (list(held), list(held.values())),
            lambda then: _same_items(held, then[0]) and _same_items(held.values(), then[1]),
            partial(_write_dict, held),
        )

    def write(then: list[Any]) -> None:
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(then)

    return _Place(partial(list, held), partial(_same_items, held), write)


def _write_dict(held: dict[Any, Any], then: tuple[list[Any], list[Any]]) -> None:
    """Keep the entries that are in order, since another thread may be reading a module's globals."""
    keys, values = then
    in_order = next((k for k, pair in enumerate(zip(held, keys, strict=False)) if not is_(*pair)), len(keys))
    for key in list(held)[in_order:]:
        del held[key]
    for key, value in zip(keys, values, strict=True):
        held[key] = value


def _class_place(kind: type) -> _Place:
    def holds(then: dict[str, Any]) -> bool:
        return len(vars(kind)) == len(then) and all(vars(kind).get(k, _ABSENT) is v for k, v in then.items())

    def write(then: dict[str, Any]) -> None:
        for name in vars(kind).keys() - then.keys():
            type.__delattr__(kind, name)
        for name, value in then.items():
            if vars(kind).get(name, _ABSENT) is not value:
                type.__setattr__(kind, name, value)

    return _Place(lambda: dict(vars(kind)), holds, write)


def _global_place(scope: dict[str, Any], name: str) -> _Place:
    def write(then: Any) -> None:
        scope[name] = then
        if then is _ABSENT:
            del scope[name]

    return _Place(lambda: scope.get(name, _ABSENT), lambda then: scope.get(name, _ABSENT) is then, write)


def _attribute_place(owner: Any, name: str) -> _Place:
    def read() -> Any:
        try:
            return getattr(owner, name)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            return _ABSENT

    def write(then: Any) -> None:
        if then is _ABSENT:
            object.__delattr__(owner, name)
        else:
            object.__setattr__(owner, name, then)

    return _Place(read, lambda then: read() is then, write)


def generator_place(item: Any) -> _Place | None:
    """Return how to read and write the state of a random generator, or None for any other object."""
    kind = type(item)
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    if issubclass(kind, torch.Generator):
        read, write = item.get_state, item.set_state
    elif issubclass(kind, np.random.RandomState):
        read, write = partial(item.get_state, legacy=False), item.set_state
    elif issubclass(kind, np.random.Generator):
        bits = item.bit_generator
        read, write = (lambda: copy.deepcopy(bits.state)), partial(setattr, bits, "state")
    elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        read, write = item.getstate, item.setstate
    else:
        return None
    # Writing a generator's state is as quick as comparing it.
    return _Place(read, lambda _: False, write, "generator")


def _tensor_place(tensor: Tensor) -> _Place:
    def read() -> tuple[Tensor, Tensor, bool, Tensor | None]:
        return tensor.data, tensor.data.clone(), tensor.requires_grad, tensor.grad if tensor.is_leaf else None

    def lies_at(data: Tensor) -> bool:
        return (tensor.data_ptr(), tensor.shape, tensor.dtype) == (data.data_ptr(), data.shape, data.dtype)

    def holds(then: tuple[Tensor, Tensor, bool, Tensor | None]) -> bool:
        data, values, requires_grad, gradient = then
        same_role = tensor.requires_grad == requires_grad and (not tensor.is_leaf or tensor.grad is gradient)
        return same_role and lies_at(data) and _equal(data, values)

    def write(then: tuple[Tensor, Tensor, bool, Tensor | None]) -> None:
        data, values, requires_grad, gradient = then
        with torch.inference_mode(data.is_inference()):
            data.copy_(values)
        if not lies_at(data):
            tensor.data = data
        if tensor.is_leaf:
            tensor.requires_grad_(requires_grad).grad = gradient

    return _Place(read, holds, write, "tensor")


def _array_place(array: np.ndarray) -> _Place:
    return _Place(array.copy, partial(_equal, array), partial(np.copyto, array), "tensor")


def _watched_place(array: Any) -> _Place:
    def read() -> tuple[int, Any]:
        rows = array[:: math.prod(array.shape) // SAMPLED_VALUES]
        if isinstance(array, Tensor):
            return torch_compat.writes_to(array), rows.detach().clone()
        return 0, rows.copy()

    def holds(then: tuple[int, Any]) -> bool:
        writes, rows = read()
        return writes == then[0] and _equal(rows, then[1])

    return _Place(read, holds, None, "tensor")


def _equal(one: Any, other: Any) -> bool:
    """Compare two tensors or two arrays, with NaN equal to itself."""
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other) or np.array_equal(one, other, equal_nan=True)
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return torch.equal(one, other) or bool(((one == other) | ((one != one) & (other != other))).all())
