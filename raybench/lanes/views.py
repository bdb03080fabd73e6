"""Where a tensor lies in a lane's memory, and the steps that a program is made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

# Each call of a routine comes with a table of addresses. These three start it.
SCRATCH, LITERALS, NUMBERS = range(3)
FIRST_SLOT = 3


class View(NamedTuple):
    """A strided tensor, `offset` bytes after the address in one slot of the call's table."""

    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Number:
    """A Python number that an operation was given, by its position among the call's numbers."""

    position: int
    whole: bool


class Stream(Enum):
    """Stands for `run.generator` among an operation's arguments."""

    OWN = "own"


class Operation(NamedTuple):
    """One of torch's operations as it was recorded. Whatever no rule lowers is replayed as it stands."""

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    results: tuple[Any, ...] = ()
    """A view for each tensor that it returned. Python saw any other value, so every run must agree."""
    on_host: bool = False
    """Whether it ran on the CPU in a run that is on a GPU."""
    line: str = ""
    """Where Python saw a result."""


class Instruction(NamedTuple):
    """A primitive, which every kernel implements. `batched.PRIMITIVES` defines them."""

    name: str
    out: View
    inputs: tuple[View, ...]


Routine = list[Instruction | Operation]


def views_in(tree: tuple[Any, ...]) -> list[View]:
    found = []
    for item in tree:
        if isinstance(item, View):
            found.append(item)
        elif isinstance(item, tuple):
            found += views_in(item)
    return found


def replaced(tree: Any, kind: Any, function: Any) -> Any:
    """A copy of nested tuples with `function` applied to each item of a `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if not isinstance(tree, tuple) or isinstance(tree, View):
        return tree
    return tuple.__new__(type(tree), [replaced(item, kind, function) for item in tree])


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest axes that walk several tensors together: each one's length and strides, innermost first."""
    axes = [(size, steps) for size, *steps in zip(shape, *strides, strict=True) if size != 1]
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in sorted(axes, key=lambda axis: axis[1]):
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1]]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, tuple(steps)))
    return merged
