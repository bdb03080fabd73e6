"""This module is the small array language that rules are written in. Using an array emits primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from raybench.lanes.ir import LITERALS, Instruction, Routine, View, dense_strides, merged_axes

NUMPY_TYPES = {torch.float32: "f4", torch.float64: "f8", torch.int64: "i8", torch.bool: "?"}
MOST_AXES = 8


broadcast = lru_cache(1024)(np.broadcast_shapes)


class Unsupported(Exception):
    """This form of an operation has no rule, so torch itself will run it."""


class Literals:
    """The pool of constants that rules introduce, which a whole program shares."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def view(self, value: Any, dtype: torch.dtype) -> View:
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(NUMPY_TYPES[dtype])
        data = array.tobytes()
        if data not in self._offsets:
            self._offsets[data] = len(self.data)
            self.data += data + bytes(-len(data) % 8)
        return View(LITERALS, self._offsets[data], array.shape, dense_strides(array.shape), dtype)


class RoutineBuilder:
    """A builder that collects the steps of one routine and the temporaries that they need.

    Arithmetic is done in the type `real`, and a comparison gives 0 or 1.
    """

    def __init__(self, literals: Literals, first_temporary: int) -> None:
        self.literals = literals
        self.steps: Routine = []
        self.sizes: dict[int, int] = {}
        """The bytes of each temporary, by slot."""
        self.real = torch.float32
        self._first_temporary = first_temporary

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Array:
        dtype = dtype or self.real
        slot = self._first_temporary + len(self.sizes)
        self.sizes[slot] = math.prod(shape) * dtype.itemsize
        return Array(self, View(slot, 0, tuple(shape), dense_strides(shape), dtype))

    def array(self, value: Any) -> Array:
        if isinstance(value, Array):
            return value.to(self.real)
        return Array(self, self.literals.view(value, self.real))

    def emit(self, name: str, out: Array, *inputs: Array) -> Array:
        if max(array.ndim for array in (out, *inputs)) > MOST_AXES:
            raise Unsupported
        self.steps.append(Instruction(name, out.view, tuple(array.view for array in inputs)))
        return out

    def map(self, name: str, *operands: Any) -> Array:
        arrays = [self.array(operand) for operand in operands]
        shape = broadcast(*(array.shape for array in arrays))
        return self.emit(name, self.empty(shape), *(array.expand(shape) for array in arrays))


def apply(name: str, *operands: Any) -> Array:
    """An elementwise primitive of arrays and numbers."""
    return next(operand for operand in operands if isinstance(operand, Array)).code.map(name, *operands)


def _operator(name: str, *, reflected: bool = False) -> Any:
    return lambda x, y: apply(name, y, x) if reflected else apply(name, x, y)


class Array:
    """An array is a tensor with no values yet. Its methods make views of it or emit instructions."""

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)

    def __init__(self, code: RoutineBuilder, view: View) -> None:
        if view.dtype not in NUMPY_TYPES or 0 in view.shape:
            raise Unsupported
        self.code, self.view = code, view
        self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype
        self.ndim = len(view.shape)

    def __bool__(self) -> bool:
        # A rule has branched on a number that changes from call to call.
        raise Unsupported

    def __neg__(self) -> Array:
        return self * -1

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Array:
        offset = self.view.offset + skip * self.dtype.itemsize
        return Array(self.code, View(self.view.slot, offset, tuple(shape), tuple(strides), self.dtype))

    def permute(self, *axes: int) -> Array:
        return self.strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def moved(self, axis: int, to: int) -> Array:
        axes = list(range(self.ndim))
        axes.insert(to % self.ndim, axes.pop(axis))
        return self.permute(*axes)

    @property
    def mT(self) -> Array:
        return self.moved(-1, -2)

    def unsqueeze(self, axis: int) -> Array:
        return self.strided((*self.shape, 1), (*self.strides, 0)).moved(-1, axis)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Array:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def expand(self, shape: Sequence[int]) -> Array:
        if self.shape == shape:
            return self
        if broadcast(self.shape, tuple(shape)) != tuple(shape):
            raise Unsupported
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - self.ndim) + own)

    def reshape(self, *shape: int) -> Array:
        shape = tuple(math.prod(self.shape) // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(shape) != math.prod(self.shape):
            raise Unsupported
        runs = merged_axes(self.shape, [dense_strides(self.shape), self.strides])
        strides = []
        for size in reversed(shape):
            length, (_, stride) = runs.pop(0) if runs else (1, (0, 0))
            if length % size:
                return self.copy().strided(shape, dense_strides(shape))
            strides.append(stride)
            if length > size:
                runs.insert(0, (length // size, (0, stride * size)))
        return self.strided(shape, strides[::-1])

    def assign(self, value: Any) -> Array:
        if not isinstance(value, Array):
            value = Array(self.code, self.code.literals.view(value, self.dtype))
        return self.code.emit("copy", self, value.expand(self.shape))

    def copy(self) -> Array:
        return self.code.empty(self.shape, self.dtype).assign(self)

    def to(self, dtype: torch.dtype) -> Array:
        return self if dtype == self.dtype else self.code.empty(self.shape, dtype).assign(self)

    def axes(self, dim: int | Sequence[int] | None) -> list[int]:
        """The axes that torch means by a `dim` argument."""
        chosen = [dim] if isinstance(dim, int) else dim or range(self.ndim)
        return sorted(axis % self.ndim for axis in chosen) if self.ndim else []

    def count(self, dim: int | Sequence[int] | None = None) -> int:
        return math.prod(self.shape[axis] for axis in self.axes(dim))

    def reduce(self, name: str, dim: int | Sequence[int] | None = None, *others: Array) -> Array:
        """Reduce some axes, leaving them with length 1. The primitive reduces only its inputs' last."""
        inputs, axes = [self.code.array(x) for x in (self, *others)], self.axes(dim)
        kept = [axis for axis in range(self.ndim) if axis not in axes]
        runs = merged_axes([self.shape[a] for a in axes], [[x.strides[a] for a in axes] for x in inputs])
        runs = runs or [(1, (0,) * len(inputs))] * len(others)
        shape = [*(self.shape[axis] for axis in kept), *(size for size, _ in runs)]
        inputs = [
            x.strided(shape, [*(x.strides[axis] for axis in kept), *(steps[k] for _, steps in runs)])
            for k, x in enumerate(inputs)
        ]
        while inputs[0].ndim > len(kept):
            inputs = [self.code.emit(name, self.code.empty(inputs[0].shape[:-1]), *inputs)]
            name = "sum" if others else name
        return inputs[0].reshape(*(1 if axis in axes else size for axis, size in enumerate(self.shape)))

    def sum(self, dim: int | Sequence[int] | None = None) -> Array:
        return self.reduce("sum", dim)

    def dot(self, other: Array, dim: int | Sequence[int] | None = None) -> Array:
        """Sum the products with an array that broadcasts to this shape, without storing them."""
        return self.reduce("dot", dim, other.expand(self.shape))

    def mean(self, dim: int | Sequence[int] | None = None) -> Array:
        return self.sum(dim) / self.count(dim)

    def __matmul__(self, other: Array) -> Array:
        return self.matmul(other, 0)

    def matmul(self, other: Array, addend: Any) -> Array:
        """Return the product of matrices plus `addend`, which costs nothing if it is a row or a column."""
        left, right, addend = map(self.code.array, (self, other, addend))
        batch = broadcast(left.shape[:-2], right.shape[:-2])
        shape = (*batch, left.shape[-2], right.shape[-1])
        left, right = (x.expand((*batch, *x.shape[-2:])) for x in (left, right))
        bias = addend.expand(shape)
        if sorted(bias.strides[-2:]) not in ([0, 0], [0, 1]):
            return left @ right + addend
        return self.code.emit("matmul", self.code.empty(shape), left, right, bias)

    def take(self, index: Array, *, wrap: bool = False) -> Array:
        """Choose along the last axis with `index`, which broadcasts against the others."""
        if index.dtype != torch.int64:
            raise Unsupported
        shape = broadcast(self.shape[:-1], index.shape)
        out, source = self.code.empty(shape, self.dtype), self.expand((*shape, self.shape[-1]))
        return self.code.emit("take_wrapped" if wrap else "take", out, source, index.expand(shape))
