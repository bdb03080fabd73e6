"""Writes what has changed in a run to a folder of a zip file, and applies it to a run that has just started.

The folder holds one pickle, and a member for each large storage. The pickle refers by name to the objects
that the run had at its start, so that closures, hooks and views stay attached to what they were.
"""

import hashlib
import io
import marshal
import pickle
import weakref
from collections.abc import Callable
from gc import get_referents
from importlib import import_module
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from raybench.training import state, torch_compat
from raybench.training.checkpoints import objects
from raybench.training.checkpoints.objects import Unsavable
from raybench.training.checkpoints.start import VALUES, Start, StartObject

INLINE_BYTES = 16 << 10
"""A storage up to this size is kept in the pickle."""
LOWEST_ADDRESS = 1 << 20


class _Unchanged:
    """Stands for the value that a key had at the start, such as a path that differs between nodes."""


class _KeyAt(NamedTuple):
    """Stands for a number that was a key at the start, such as a hook's, which differs between processes."""

    position: int


def save(start: Start, extra: Any, archive: ZipFile, folder: str) -> dict[int, Any]:
    """Write the changes and `extra`. Return the objects that were copied, by their ids."""
    changed, replaced = start.changes()
    storages = [known for known in changed if isinstance(known.item, UntypedStorage)]
    others = {one.name: _state_of(one, replaced) for one in changed if type(one.item) is not UntypedStorage}
    pickler = _dumped(start, (others, extra), replaced)
    in_place = [(known.name, known.item.nbytes()) for known in storages]
    archive.writestr(f"{folder}/storages", pickle.dumps(in_place))
    archive.writestr(f"{folder}/objects", pickler.file.getvalue())
    for number, storage in enumerate([*pickler.storages, *(known.item for known in storages)]):
        member = f"new/{number}" if number < len(pickler.storages) else number - len(pickler.storages)
        with archive.open(f"{folder}/{member}", "w", force_zip64=True) as file:
            for piece in objects.pieces_of(storage):
                file.write(piece)
    return pickler.copied


def load(start: Start, archive: ZipFile, folder: str) -> Any:
    """Bring the run to the saved state, and return `extra`. A missing folder stands for the start itself."""
    is_saved = f"{folder}/objects" in archive.namelist()
    in_place = dict(pickle.loads(archive.read(f"{folder}/storages"))) if is_saved else {}
    for number, (name, size) in enumerate(in_place.items()):
        with archive.open(f"{folder}/{number}") as file:
            objects.read_into(start.by_name[name].item, size, file)
    loaded: Any = _Unpickler(start, archive, folder).load() if is_saved else ({}, None)
    others, extra = loaded
    for name in (*in_place, *others):
        start.by_name[name].saved = True
    for name, known in start.by_name.items():
        if name in others:
            _write(known, *others[name])
        elif name not in in_place and start.has_changed(known):
            if known.watched is not None:
                raise ValueError(f"{known.path} has changed since the run started")
            _write(known, known.fields, known.items, known.layout)
        elif not is_saved and known.generator is not None:
            _write(known, None, None, known.generator)
    return extra


def describe_iterator(start: Start, iterator: Any) -> tuple[str, dict[int, Any]]:
    """Return a hash of all that an iterator holds, local variables too, and those objects by their ids."""
    pickler = _Pickler(start, set(), {}, _frame_of)
    pickler.save(iterator)
    found = hashlib.sha256(pickler.file.getvalue())
    for storage in pickler.storages:
        found.update(str(objects.checksum(storage, float("inf"))).encode())
    return found.hexdigest(), pickler.copied


def _frame_of(generator: Any) -> Any:
    held = [item for item in get_referents(generator) if not isinstance(item, CodeType | FunctionType | str)]
    frame = generator.gi_frame
    return tuple, ([frame and frame.f_lasti, *(item for item in held if item is not frame)],)


def _state_of(known: StartObject, replaced: set[int]) -> tuple[Any, Any, Any]:
    item = known.item
    if place := state.generator_place(item):
        return None, None, place.read()
    rest: Any = item.copy() if isinstance(item, np.ndarray) else None
    if isinstance(item, Tensor):
        if not objects.is_dense(item):
            raise Unsavable(
                f"{known.path} is a sparse, quantised or wrapped tensor that has changed in place"
            )
        rest = objects.layout_of(item)

    def marked(now: Any, then: Any) -> Any:
        if not isinstance(now, dict):
            return now
        numbered = {key: _KeyAt(position) for position, key in enumerate(then) if type(key) is int}
        same = {key for key, value in now.items() if type(key) is str and then.get(key, _Unchanged) is value}
        return {
            numbered.get(key, key): _Unchanged if key in same and id(value) not in replaced else value
            for key, value in now.items()
        }

    return marked(objects.fields_of(item), known.fields), marked(objects.items_of(item), known.items), rest


def _write(known: StartObject, fields: Any, items: Any, rest: Any) -> None:
    item = known.item
    if place := state.generator_place(item):
        assert place.write
        place.write(rest)
        return
    if isinstance(item, np.ndarray) and item.flags.writeable:
        np.copyto(item, rest)
    elif isinstance(item, Tensor):
        item.data = objects.tensor_at(*rest)

    def unmarked(saved: Any, then: Any) -> Any:
        if not isinstance(saved, dict):
            return saved
        keys = list(then)
        return {
            keys[key.position] if type(key) is _KeyAt else key: then[key] if value is _Unchanged else value
            for key, value in saved.items()
        }

    objects.write_fields(item, unmarked(fields, known.fields))
    if items is not None:
        objects.write_items(item, unmarked(items, known.items))


def _dumped(start: Start, value: Any, replaced: set[int]) -> "_Pickler":
    """Pickle a value. An integer that is an object's id or a tensor's address is saved as just that."""
    first = _Pickler(start, replaced, {})
    first.save(value)
    every = [*(known.item for known in start.by_name.values()), *first.copied.values()]
    addresses: dict[int, tuple[Callable[[Any], int], Any]] = {id(item): (id, item) for item in every}
    if first.integers - addresses.keys():
        tensors = (item for item in every if objects.is_dense(item) and not nn.parameter.is_lazy(item))
        addresses = {tensor.data_ptr(): (_address_of, tensor) for tensor in tensors} | addresses
    if first.integers.isdisjoint(addresses):
        return first
    second = _Pickler(start, replaced, addresses)
    second.save(value)
    return second


def _address_of(tensor: Tensor) -> int:
    return tensor.data_ptr()


class _Pickler(pickle.Pickler):
    """Refers to the objects of the start, and copies all others without losing an attribute or a view."""

    def __init__(
        self,
        start: Start,
        replaced: set[int],
        addresses: dict[int, Any],
        reduce_generator: Callable[[Any], Any] | None = None,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self._known, self._replaced, self._addresses = start.by_id, replaced, addresses
        self._reduce_generator = reduce_generator
        self._numbers: dict[int, tuple[int, Any]] = {}
        self.storages: list[UntypedStorage] = []
        self.integers: set[int] = set()
        self.copied: dict[int, Any] = {}

    def save(self, value: Any) -> None:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise Unsavable(f"it keeps an object that cannot be pickled ({error})") from error

    def persistent_id(self, item: Any) -> Any:
        kind = type(item)
        if kind is int and item in self._known and item not in self._replaced:
            return "address", id, self._known[item].item
        if kind is int and item >= LOWEST_ADDRESS:
            self.integers.add(item)
            return ("address", *self._addresses[item]) if item in self._addresses else None
        if kind is float:
            # pickle makes two floats of one, and the schedule tells by identity who set a learning rate.
            return "float", str(self._numbers.setdefault(id(item), (len(self._numbers), item))[0]), item.hex()
        if issubclass(kind, VALUES):
            return None
        if id(item) in self._known and id(item) not in self._replaced:
            return self._known[id(item)].name.hex()
        if kind is UntypedStorage and item.nbytes() > INLINE_BYTES:
            if id(item) not in self.copied:
                self._numbers[id(item)] = len(self.storages), item
                self.storages.append(item)
            self.copied[id(item)] = item
            return "storage", str(self._numbers[id(item)][0]), str(item.nbytes()), str(item.device)
        self.copied[id(item)] = item
        return None

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is UntypedStorage:
            return _storage, (b"".join(objects.pieces_of(item)), str(item.device))
        if objects.is_dense(item):
            return self._tensor(item)
        if kind is np.ndarray and (view := _view_of(item)):
            return view
        if kind is FunctionType and not _is_importable(item):
            parts = item.__globals__, item.__code__, item.__name__, item.__closure__
            if id(item.__globals__) not in self._known:
                parts = import_module(item.__globals__["__name__"]), *parts[1:]
            return _function, parts, objects.fields_of(item), None, None, objects.write_fields
        if kind is CellType:
            return _cell, (), objects.fields_of(item), None, None, objects.write_fields
        if kind is CodeType:
            return marshal.loads, (marshal.dumps(item),)
        if kind is MethodType:
            return _method, (item.__func__, item.__self__)
        if kind is ModuleType:
            return import_module, (item.__name__,)
        if issubclass(kind, weakref.ref):
            return _weak_reference, (kind, item())
        if kind is GeneratorType and self._reduce_generator:
            return self._reduce_generator(item)
        if _is_copied_by_attributes(kind):
            return _instance, (kind,), objects.fields_of(item), None, None, _fill
        return NotImplemented

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor.grad_fn and torch_compat.can_backpropagate(tensor) and not self._reduce_generator:
            raise Unsavable("it keeps a tensor that is attached to an autograd graph, and needs a .detach()")
        # Conjugation and negation may be flags, which the storage does not show.
        layout = objects.layout_of(tensor.resolve_conj().resolve_neg())
        fields = objects.fields_of(tensor)
        if type(tensor) is Tensor and not (tensor.requires_grad or fields["__dict__"]):
            return objects.tensor_at, layout
        return objects.tensor_at, layout, fields, None, None, objects.write_fields


class _Unpickler(pickle.Unpickler):
    """Undoes the references that `_Pickler` makes."""

    def __init__(self, start: Start, archive: ZipFile, folder: str) -> None:
        super().__init__(io.BytesIO(archive.read(f"{folder}/objects")))
        self._start, self._archive, self._folder = start, archive, folder
        self._made: dict[tuple[str, ...], Any] = {}

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case "address", find, item:
                return find(item)
            case "float", _, digits:
                return self._made.setdefault(reference, float.fromhex(digits))
            case "storage", number, size, device:
                if reference not in self._made:
                    self._made[reference] = UntypedStorage(int(size), device=device)
                    with self._archive.open(f"{self._folder}/new/{number}") as file:
                        objects.read_into(self._made[reference], int(size), file)
                return self._made[reference]
        return self._start.by_name[bytes.fromhex(reference)].item


def _is_copied_by_attributes(kind: type) -> bool:
    """Torch's own pickling drops an optimizer's attributes, and refuses a parametrised module."""
    if not issubclass(kind, nn.Module | Optimizer) or issubclass(kind, torch.jit.ScriptModule):
        return False
    return not (state.is_users_class(kind) and vars(kind).keys() & {"__reduce__", "__getstate__"})


def _is_importable(function: Any) -> bool:
    found: Any = import_module(function.__module__) if function.__module__ else None
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _view_of(array: np.ndarray) -> Any:
    """Return how to rebuild an array that shares another's memory, or None if it has its own."""
    base = array.base
    if isinstance(base, Tensor):
        base = base.untyped_storage()
        first = base.data_ptr()
    elif isinstance(base, np.ndarray) and base.flags.c_contiguous and not array.dtype.hasobject:
        first = base.ctypes.data
    else:
        return None
    return _view, (base, array.shape, array.dtype, array.ctypes.data - first, array.strides)


def _view(base: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    memory = objects.tensor_at(base, torch.uint8).numpy() if isinstance(base, UntypedStorage) else base
    return np.ndarray(shape, dtype, memory, offset, strides)


def _storage(content: bytes, device: str) -> UntypedStorage:
    storage = UntypedStorage(len(content), device=device)
    objects.read_into(storage, len(content), io.BytesIO(content))
    return storage


def _function(scope: Any, code: CodeType, name: str, closure: Any) -> Any:
    return FunctionType(code, scope if isinstance(scope, dict) else vars(scope), name, None, closure)


def _cell() -> CellType:
    return CellType()


def _method(function: Any, owner: Any) -> MethodType:
    return MethodType(function, owner)


def _weak_reference(kind: Any, referent: Any) -> Any:
    return kind(set() if referent is None else referent)


def _instance(kind: type) -> Any:
    return object.__new__(kind)


def _fill(item: Any, fields: dict[str, Any]) -> None:
    objects.write_fields(item, fields)
    if isinstance(item, Optimizer):
        Optimizer.__setstate__(item, {})  # This has torch call the hooks that count its steps.
