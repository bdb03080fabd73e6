"""Names each object of a run that has just started, and later finds those that have changed.

An object's name is a hash of the path by which it was first reached, so it is the same in every process
that starts the same run.
"""

import hashlib
import io
import logging
import math
import pickle
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from operator import is_
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from raybench.plugins.base import PluginBase
from raybench.training import state, torch_compat
from raybench.training.checkpoints import objects
from raybench.training.checkpoints.objects import Unsavable

EXACTLY_WATCHED_BYTES = 8 << 20
"""A larger tensor of the track is watched through samples, and through torch's count of its writes."""

VALUES = (
    *(type(None), int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.Size, np.generic, np.dtype),
)
"""These hold no state, and which object has the value does not matter."""
_CONSTANTS = (Enum, PurePath, CodeType, logging.Logger, type(threading.Lock()), type(threading.RLock()))
_MACHINERY = ("typing", "threading", *torch_compat.COMPILER, "torch.distributed.", "raybench.")
"""Instances from these modules belong to the process, and not to the run."""


@dataclass(eq=False)
class StartObject:
    """One object, with what it held at the start."""

    item: Any
    name: bytes
    path: str
    """The end of the path to it, for messages."""
    depth: int
    """This is -1 in what the idea, the model or an optimizer holds, which must be saved in full. It is 0 in
    the track and the modules, and counts upward inside other packages' objects there, of which only random
    generators are saved."""
    fields: dict[str, Any] = field(default_factory=dict)
    items: Any = None
    layout: tuple[Any, ...] | None = None
    watched: Any = None
    """A checksum or a pickle of the state that lies in no attribute."""
    generator: Any = None
    """The state of a random generator."""
    owner: Tensor | None = None
    """The first tensor over a storage."""
    saved: bool = False
    """Whether it goes into every checkpoint from now on."""


class Start:
    """The objects that can be reached from a run as it starts.

    `own` are saved in full or not at all. `data` are followed as far as `state.SavedState` follows them.
    `engine` are those of raybench's own classes whose instances are part of the run.
    `skip` are not looked into.
    """

    def __init__(
        self,
        own: Mapping[str, Any],
        data: Mapping[str, Any],
        engine: tuple[type, ...],
        skip: Sequence[Any] = (),
    ) -> None:
        self.by_id: dict[int, StartObject] = {}
        self.by_name: dict[bytes, StartObject] = {}
        self._engine = (PluginBase, nn.Module, *engine)
        self._opaque: list[StartObject] = []
        self._add_all({f"skipped{k}": item for k, item in enumerate(skip)}, b"", "", 0)
        for roots in [self._add_all(own, b"", "", -1), self._add_all(data, b"", "", 0)][::-1]:
            near, far = deque(roots), deque[StartObject]()
            while near or far:
                known = (near or far).popleft()
                for child in self._visit(known):
                    (far if child.depth > 0 else near).append(child)

    def _add_all(self, children: Mapping[str, Any], name: bytes, path: str, depth: int) -> list[StartObject]:
        added = []
        for label, item in children.items():
            if issubclass(type(item), VALUES):
                continue
            # What the run holds is restored whole, even if another package's object holds it too.
            if (met := self.by_id.get(id(item))) and not depth <= 0 < met.depth:
                continue
            step = f"/{label}:{type(item).__name__}".encode(errors="replace")
            shown = path if label.startswith("__") else f"{path}.{label}".lstrip(".")[-80:]
            known = StartObject(item, hashlib.blake2b(name + step, digest_size=12).digest(), shown, depth)
            self.by_id[id(item)] = self.by_name[known.name] = known
            added.append(known)
        return added

    def _visit(self, known: StartObject) -> list[StartObject]:
        """Record what one object holds, and return those of its parts that are new."""
        item, kind, depth = known.item, type(known.item), known.depth
        if place := state.generator_place(item):
            known.saved, known.generator = True, place.read()
            return []
        if not self._is_followed(item):
            return []
        if issubclass(kind, type | ModuleType):
            depth = 0
        elif depth >= 0 and not _is_builtin(item):
            depth = 0 if state.is_restored(kind) else depth + 1
        if depth > state.FOREIGN_DEPTH:
            return []
        fields, items = objects.fields_of(item), objects.items_of(item)
        children = {**objects.fixed_parts_of(item), **fields, **_labelled(items, item, whole=depth < 0)}
        if issubclass(kind, type):
            children |= {f"__base{k}": base for k, base in enumerate(item.__bases__)}
        if depth <= 0:
            known.fields, known.items = fields, items
            self._watch(known)
        if known.layout:
            children["__storage"] = known.layout[0]
        found = self._add_all(children, known.name, known.path, depth)
        if known.layout:
            storage = self.by_id[id(known.layout[0])]
            storage.owner, storage.saved = item, storage.saved or item.requires_grad
        return found

    def _is_followed(self, item: Any) -> bool:
        kind = type(item)
        if issubclass(kind, ModuleType):
            return state.is_users_module(item)
        if issubclass(kind, type):
            return state.is_users_class(item)
        if issubclass(kind, _CONSTANTS) or (issubclass(kind, io.IOBase) and _is_only_written(item)):
            return False
        if kind is FunctionType:
            return not item.__globals__.get("__name__", "").startswith(_MACHINERY[:-1])
        return issubclass(kind, self._engine) or not str(kind.__module__).startswith(_MACHINERY)

    def _watch(self, known: StartObject) -> None:
        item = known.item
        kind: Any = type(item)
        if objects.is_dense(item) and not nn.parameter.is_lazy(item):
            known.layout = objects.layout_of(item)
        elif issubclass(kind, Tensor | UntypedStorage | np.ndarray):
            known.watched = None if known.saved else _fingerprint(known)
        elif issubclass(kind, set):
            # Its order differs between processes, so its members have no names.
            known.saved = known.depth < 0
        elif known.depth < 0 and not (_is_builtin(item) or objects.is_transparent(kind)):
            known.watched = _pickled(known)
            self._opaque.append(known)

    def changes(self) -> tuple[list[StartObject], set[int]]:
        """Return the objects to save, and the ids of those that must be replaced by a copy."""
        replaced = {id(one.item) for one in self._opaque if one.saved or _pickled(one) != one.watched}
        for known in self._opaque:
            known.saved = id(known.item) in replaced
        for known in self.by_name.values():
            if replaced and not replaced.isdisjoint(map(id, objects.fixed_parts_of(known.item).values())):
                raise Unsavable(f"{known.path} holds an object that cannot be restored in place")
            known.saved = known.saved or self.has_changed(known) or not replaced.isdisjoint(_held(known))
        return [one for one in self.by_name.values() if one.saved and id(one.item) not in replaced], replaced

    def has_changed(self, known: StartObject) -> bool:
        item = known.item
        if known.layout and not _same_layout(known.layout, objects.layout_of(item)):
            return True
        if isinstance(known.watched, tuple) and _fingerprint(known) != known.watched:
            return True
        if known.fields and not _same(known.fields, objects.fields_of(item)):
            return True
        return known.items is not None and not _same(known.items, objects.items_of(item))


def _is_builtin(item: Any) -> bool:
    """Return whether `objects` knows all that this object holds, although it is written in C."""
    kinds = (
        *objects.CONTAINERS,
        type,
        ModuleType,
        FunctionType,
        CellType,
        Tensor,
        UntypedStorage,
        np.ndarray,
    )
    return issubclass(type(item), kinds) or objects.is_immutable(item)


def _is_only_written(file: Any) -> bool:
    return file.closed or not file.readable()


def _labelled(items: Any, container: Any, *, whole: bool) -> dict[str, Any]:
    if items is None or isinstance(container, set):
        return {}
    count = len(items) if whole or len(items) <= state.MOST_ITEMS else state.ITEMS_OF_A_LARGER_ONE
    if not isinstance(items, dict):
        return {str(position): item for position, item in enumerate(items[:count])}
    labelled: dict[str, Any] = {}
    for position, (key, value) in enumerate(islice(items.items(), count)):
        if type(key) is not str:
            labelled |= {f"key {position}": key, str(position): value}
        elif whole or key[:2] != "__":
            labelled[key] = value
    return labelled


def _held(known: StartObject) -> Iterator[int]:
    items = known.items.values() if isinstance(known.items, dict) else known.items or ()
    return map(id, (*known.fields.values(), *items))


def _fingerprint(known: StartObject) -> tuple[int, ...]:
    item, most = known.item, math.inf if known.depth < 0 else EXACTLY_WATCHED_BYTES
    if isinstance(item, Tensor):
        return () if nn.parameter.is_lazy(item) else (torch_compat.writes_to(item),)
    if known.owner is not None and item.nbytes() > most:
        return objects.checksum(item, most), torch_compat.writes_to(known.owner)
    return (objects.checksum(item, most),)


def _pickled(known: StartObject) -> bytes:
    try:
        return pickle.dumps(known.item)
    except Exception:
        raise Unsavable(f"{known.path} is a {type(known.item).__name__}, which cannot be pickled") from None


def _same(then: Any, now: Any) -> bool:
    """Return whether two lists, or two dicts, hold the very same objects."""
    if len(then) != len(now) or not all(map(is_, then, now)):
        return False
    return not isinstance(then, dict) or all(map(is_, then.values(), now.values()))


def _same_layout(then: tuple[Any, ...], now: tuple[Any, ...]) -> bool:
    return then[0] is now[0] and then[1:] == now[1:]
