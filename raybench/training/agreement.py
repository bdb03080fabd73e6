"""Refuses an arm whose ranks have come apart, because it keeps something of the rows that only one saw."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from raybench.plugins.bytecode import names_in
from raybench.plugins.locations import is_users
from raybench.plugins.run import Run
from raybench.training.frozen import checksum
from raybench.training.ranks import Group, disagreement
from raybench.training.state import is_users_class

STATE_DEPTH, STATE_ITEMS = 5, 5000
"""This is how far attributes are followed when the ranks compare them."""
SAMPLED_VALUES = 1 << 16
LOWEST_ADDRESS = 1 << 32
"""A larger key of a dict may be an object's `id`, which differs between processes."""
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_PASSED_OVER = ("track", "model", "idea", "hp", "batch", "logs")
"""Of the run's attributes, the first four are compared part by part. `loss` may change the other two."""


@torch.no_grad()
def check_agreement(run: Run, weights: Tensor) -> None:
    """Compare what the ranks hold between two steps. `weights` are a sample of the model's."""
    if not Group.rank:
        return
    mine = {name: repr([*islice(_checksums(held, STATE_DEPTH), STATE_ITEMS)]) for name, held in _state(run)}
    mine["the weights"] = repr(checksum(weights))
    every: list[Any] = [None] * Group.rank.of
    distributed.all_gather_object(every, mine)
    for name in dict.fromkeys(name for theirs in every for name in theirs):
        if len({theirs.get(name) for theirs in every}) > 1:
            raise disagreement(name)


def _state(run: Run) -> Iterator[tuple[str, Any]]:
    """Yield each place where a hook can keep something, with its name."""
    owners = {"self": vars(run.idea), "run.hp": vars(run.hp), "run.track": vars(run.track)}
    owners["run"] = {name: value for name, value in vars(run).items() if name not in _PASSED_OVER}
    for path, module in run.model.named_modules(prefix="model"):
        # Trained weights are left to their sample.
        frozen = {name: w for name, w in module.named_parameters(recurse=False) if not w.requires_grad}
        owners[path] = {**_attributes(module), **frozen}
    for kind in filter(is_users_class, type(run.idea).__mro__):
        owners[kind.__name__] = {name: value for name, value in vars(kind).items() if name[:2] != "__"}
        for method in filter(_is_users_function, vars(kind).values()):
            scope = method.__globals__
            yield from ((name, scope[name]) for name in names_in(method.__code__) if name in scope)
    yield from ((f"{owner}.{name}", value) for owner, held in owners.items() for name, value in held.items())


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's own buffers and plain attributes."""
    plain = {name: value for name, value in vars(module).items() if name not in _OF_ANY_MODULE}
    return plain | dict(module.named_buffers(recurse=False))


def _checksums(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        yield checksum(torch.from_numpy(value.flat[:: value.size // SAMPLED_VALUES + 1].astype(float)))
    elif isinstance(value, Tensor):
        if value.layout is torch.strided and not (value.is_nested or nn.parameter.is_lazy(value)):
            yield checksum(value.detach().reshape(-1)[:: value.numel() // SAMPLED_VALUES + 1])
    elif isinstance(value, int | float | np.number | np.bool_):
        yield value
    elif depth:
        for part in islice(_parts(value), STATE_ITEMS):
            yield from _checksums(part, depth - 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, nn.Module):
        return chain(value.parameters(), *(_attributes(part).values() for part in value.modules()))
    if isinstance(value, dict):
        # Hooks are kept under numbers that differ between processes.
        keys = (key for key, item in value.items() if not callable(item))
        return chain([len(value), _numbers(keys)], value.values())
    if isinstance(value, set):
        return len(value), _numbers(value)
    if isinstance(value, list | tuple | deque):
        return chain([len(value)], value)
    if isinstance(value, CellType):
        with suppress(ValueError):  # It is empty.
            return [value.cell_contents]
    if _is_users_function(value):
        return value.__closure__ or ()
    is_followed = isinstance(value, SimpleNamespace) or is_users_class(type(value))
    return getattr(value, "__dict__", {}).values() if is_followed else ()


def _numbers(keys: Iterable[Any]) -> int:
    """Return a checksum of those keys that may be the positions of examples."""
    return hash(frozenset(key for key in keys if type(key) is int and key < LOWEST_ADDRESS))


def _is_users_function(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType) and is_users(value.__code__.co_filename)
