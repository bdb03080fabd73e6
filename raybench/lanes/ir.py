"""The intermediate representation that the tracer, the compiler and the kernels share.

A `View` locates a tensor in a lane's memory. A routine is a list of steps on views, and each step is either
an `Instruction`, which a kernel runs, or an `Operation`, which torch runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch

# Each call of a routine comes with a table of addresses. These four start it, and the first is always 0.
FIXED, SCRATCH, LITERALS, NUMBERS = range(4)
FIRST_SLOT = 4

REAL = frozenset({torch.float32, torch.float64})
"""The types in which primitives do arithmetic."""
REDUCTIONS = frozenset({"sum", "dot", "amax"})
NOT_ELEMENTWISE = REDUCTIONS | {"matmul", "take", "take_wrapped"}


class View(NamedTuple):
    """A view is a strided tensor that starts `offset` bytes after the address in a slot of a call's table."""

    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Number:
    """A placeholder for a Python number among an operation's arguments, which may differ between calls."""

    position: int
    whole: bool


class Stream(Enum):
    """Stands for `run.generator` among an operation's arguments."""

    OWN = "own"


class Operation(NamedTuple):
    """An operation is one recorded call of torch. If no rule lowers it, torch replays it as it stands."""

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
    """An instruction is one call of a primitive. `kernels.batched.PRIMITIVES` defines the primitives."""

    name: str
    out: View
    inputs: tuple[View, ...]


Routine = list[Instruction | Operation]


class Stage(Enum):
    """A stage is a part of a run. Every stage but `ALWAYS` is replayed only if the caller asks for it."""

    ALWAYS = "always"
    CURVE = "curve"
    TEST = "test"
    WEIGHTS = "weights"


class Kept(NamedTuple):
    """The place of a tensor among the *kept* bytes, which are read from a lane when its run ends."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def views_in(tree: tuple[Any, ...]) -> list[View]:
    if type(tree) is Instruction:
        return [tree.out, *tree.inputs]
    found = []
    for item in tree:
        if isinstance(item, View):
            found.append(item)
        elif isinstance(item, tuple):
            found += views_in(item)
    return found


def replaced(tree: Any, kind: Any, function: Any) -> Any:
    """Return a copy of nested tuples, with `function` applied to each item that is a `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if not isinstance(tree, tuple) or isinstance(tree, View):
        return tree
    items = [replaced(item, kind, function) if isinstance(item, (tuple, kind)) else item for item in tree]
    return tuple.__new__(type(tree), items)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """Return the fewest axes that walk several tensors together, as (length, strides), innermost first."""
    axes = [(size, steps) for size, *steps in zip(shape, *strides, strict=True) if size != 1]
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in sorted(axes, key=lambda axis: axis[1]):
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1]]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, tuple(steps)))
    return merged
