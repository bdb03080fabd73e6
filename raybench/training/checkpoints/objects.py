"""Reads and writes the state of one Python object, whatever its class."""

import copyreg
import sys
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

PIECE_BYTES = 4 << 20
SAMPLES, SAMPLE_BYTES = 64, 4096

CONTAINERS = (dict, list, set, deque)
_READ_ONLY_FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    partial: ("func", "args", "keywords"),
    FunctionType: ("__closure__",),
    np.ndarray: ("base",),
}
_TENSOR_FIELDS = ("requires_grad", "grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Unsavable(Exception):
    """The run has state that no checkpoint can hold. The message names it."""


def is_dense(item: Any) -> bool:
    """Return whether this is a tensor that a storage, a shape and strides describe in full."""
    return (
        issubclass(type(item), Tensor)
        and type(item).__torch_dispatch__ is Tensor.__torch_dispatch__
        and item.layout is torch.strided
        and not (item.is_nested or item.is_meta or item.is_quantized)
    )


@cache
def slots_of(kind: type) -> tuple[str, ...]:
    return tuple(copyreg._slotnames(kind))  # type: ignore[attr-defined]


@cache
def is_transparent(kind: type) -> bool:
    """Return whether an instance has no state but its attributes. One written in C has fields of its own."""
    pointers = len(slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ <= object.__basicsize__ + pointers * (sys.maxsize.bit_length() + 1) // 8


def fields_of(item: Any) -> dict[str, Any]:
    """Return the attributes of an object that can be assigned. Most lie in the one named `__dict__`."""
    kind: Any = type(item)
    if issubclass(kind, type):
        return {name: value for name, value in vars(item).items() if name[:2] != "__"}
    if kind is CellType:
        names: tuple[str, ...] = ("cell_contents",)
    elif kind is FunctionType:
        names = ("__dict__", "__defaults__", "__kwdefaults__")
    elif kind is ModuleType:
        names = ("__dict__",)
    elif kind in (*CONTAINERS, OrderedDict, tuple):
        return {}
    else:
        names = ("__class__", "__dict__", *slots_of(kind))
    found = {}
    for name in (*names, *(_TENSOR_FIELDS if issubclass(kind, Tensor) and item.is_leaf else ())):
        with suppress(AttributeError, ValueError):  # An empty cell raises the second.
            found[name] = object.__getattribute__(item, name)
    return found


def write_fields(item: Any, fields: dict[str, Any]) -> None:
    owner: Any = type if isinstance(item, type) else object
    present = fields_of(item)
    for name in present.keys() - fields.keys() - set(_TENSOR_FIELDS if isinstance(item, Tensor) else ()):
        owner.__delattr__(item, name)
    for name, value in fields.items():
        if name not in present or present[name] is not value:
            owner.__setattr__(item, name, value)


def items_of(item: Any) -> dict[Any, Any] | list[Any] | None:
    """Return a copy of what a mutable container holds, or None for any other object."""
    if not issubclass(type(item), CONTAINERS):
        return None
    return dict(item.items()) if isinstance(item, dict) else list(item)


def write_items(container: Any, items: dict[Any, Any] | list[Any]) -> None:
    if not isinstance(items, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
        return
    # Entries that are in order stay, since another thread may be reading a module's globals.
    keys = list(container)
    pairs = enumerate(zip(keys, items, strict=False))
    in_order = next((k for k, pair in pairs if not _same_key(*pair)), min(len(keys), len(items)))
    for key in keys[in_order:]:
        del container[key]
    for key, value in items.items():
        container[key] = value


def _same_key(one: Any, other: Any) -> bool:
    return one is other or (type(one) is str and one == other)


def fixed_parts_of(item: Any) -> dict[str, Any]:
    """Return the objects that this one refers to for as long as it lives."""
    kind = type(item)
    if issubclass(kind, tuple):
        return {str(position): part for position, part in enumerate(item)}
    if issubclass(kind, weakref.ref):
        return {"referent": item()}
    return {name: getattr(item, name) for name in _READ_ONLY_FIELDS.get(kind, ())}


def is_immutable(item: Any) -> bool:
    kind = type(item)
    return issubclass(kind, tuple | frozenset | weakref.ref) or (
        kind in _READ_ONLY_FIELDS and kind not in (FunctionType, np.ndarray)
    )


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return the arguments with which `tensor_at` makes a tensor over the same memory."""
    return tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def tensor_at(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def pieces_of(storage: UntypedStorage) -> Iterator[memoryview]:
    """Yield a storage's bytes a few megabytes at a time, so that no copy of a whole model is made."""
    for piece in tensor_at(storage, torch.uint8).split(PIECE_BYTES):
        # NumPy's view of a storage would stop it from ever being resized.
        yield piece.to("cpu", copy=True).numpy().data


def read_into(storage: UntypedStorage, size: int, file: IO[bytes]) -> None:
    if storage.nbytes() != size:
        storage.resize_(size)
    for piece in tensor_at(storage, torch.uint8).split(PIECE_BYTES) if size else ():
        piece.copy_(torch.frombuffer(bytearray(file.read(len(piece))), dtype=torch.uint8))


def checksum(memory: UntypedStorage | np.ndarray, most_bytes: float) -> int:
    """Return the CRC-32 of a storage or an array, or of samples of it if it has more than `most_bytes`."""
    pieces: Any
    if isinstance(memory, np.ndarray):
        stride = 1 if memory.nbytes <= most_bytes else max(1, len(memory) // SAMPLES)
        pieces = [np.atleast_1d(memory)[::stride].tobytes()]
    elif memory.nbytes() <= most_bytes:
        pieces = pieces_of(memory)
    else:
        rows = tensor_at(memory, torch.uint8).unfold(0, SAMPLE_BYTES, memory.nbytes() // SAMPLES)
        pieces = [rows.cpu().contiguous().numpy().data]
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return value
