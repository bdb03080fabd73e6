"""The `native` kernel replays lanes one after another in C, so that each stays in one core's cache."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Self

import numpy as np
import torch

from raybench.lanes.compile.compiler import Program
from raybench.lanes.ir import REAL, REDUCTIONS, Instruction, Operation, Routine, Stage, View, merged_axes
from raybench.lanes.kernels.interpreter import Interpreter
from raybench.lanes.kernels.library import library

AXES, OPERANDS = 9, 4
WORDS = 3 + AXES + OPERANDS * (3 + AXES)
"""The length of native.c's `Instruction`."""

AskTorch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
MergedAxis = tuple[int, tuple[int, ...]]


class NativeInterpreter(Interpreter):
    """An interpreter that encodes a program for native.c, which calls back for torch's own operations."""

    def __init__(self, program: Program, device: torch.device) -> None:
        super().__init__(program, device, 1)
        self._encode()

    def _encode(self) -> None:
        program = self.program
        self._steps = [step for routine in program.routines for step in routine]
        encoded = cache(_encoded)
        tables = np.array([address for call in program.calls for address in call.table], np.int64)
        code = np.array(
            [encoded(step) if isinstance(step, Instruction) else [0] * WORDS for step in self._steps],
            np.int64,
        )
        routines = np.array([call.routine for call in program.calls])
        lengths = np.array([len(routine) for routine in program.routines])
        widths = np.array([len(call.table) for call in program.calls])
        calls = np.column_stack(
            [(lengths.cumsum() - lengths)[routines], lengths[routines], widths.cumsum() - widths]
        ).astype(np.int64)

        @cache
        def calls_of(stages: frozenset[Stage]) -> np.ndarray:
            return calls * np.array([(1, call.stage in stages, 1) for call in program.calls])

        @cache
        def pointers(stages: frozenset[Stage]) -> list[ctypes.c_void_p]:
            arrays = (memory, code, calls_of(stages), tables)
            return [ctypes.c_void_p(array.ctypes.data) for array in arrays]

        memory, self._pointers = self.memory.numpy(), pointers

    def with_routines(self, routines: list[Routine]) -> Self:
        other = super().with_routines(routines)
        other._encode()
        return other

    def advance(self, first: int, last: int) -> None:
        (lane,), raised = self._lanes, list[BaseException]()

        @AskTorch
        def ask_torch(call: int, step: int) -> int:
            try:
                operation = self._steps[step]
                assert isinstance(operation, Operation)
                self.perform(operation, self.program.calls[call].table, lane, 0)
            except BaseException as error:
                raised.append(error)
            return len(raised)

        pointers = self._pointers(self._stages)
        if not lane.error and _function("run")(*pointers, *map(ctypes.c_int64, (first, last)), ask_torch):
            error = raised[0] if raised else IndexError("an index is out of range")
            if not isinstance(error, Exception):
                raise error
            lane.error = error


def _function(name: str) -> Callable[..., int]:
    return getattr(library(), name)


def _encoded(instruction: Instruction) -> list[int]:
    name, out, inputs = instruction
    precision = str(out.dtype).removeprefix("torch.")
    views = [out, *inputs]
    if name == "matmul":
        views = _cheaper_way_round(*views)
        kernel, inner, axes = f"matmul_{precision}", 3, _product_axes(*views)
    elif name in REDUCTIONS:
        views = [out, source := inputs[0], other := inputs[-1]]
        kept = merged_axes(out.shape, [source.strides[:-1], other.strides[:-1], out.strides])
        axes = [(size, (steps[2], *steps[:2])) for size, steps in _padded(kept, 1)]
        axes.insert(1, (source.shape[-1], (0, source.strides[-1], other.strides[-1])))
        kernel, inner = f"{name}_{precision}", 2
    elif name.startswith("take"):
        source, index = inputs
        axes = _padded(merged_axes(out.shape, [out.strides, source.strides[:-1], index.strides]), 2)
        axes.insert(2, (source.shape[-1], (0, source.strides[-1], 0)))
        kernel, inner = f"{name}_{out.dtype.itemsize}", 3
    else:
        is_cast = name == "copy" and not (out.dtype == inputs[0].dtype and out.dtype in REAL)
        from_precision = str(inputs[0].dtype).removeprefix("torch.")
        kernel = f"cast_{precision}_{from_precision}" if is_cast else f"{name}_{precision}"
        inner, axes = 2, _elementwise_axes(views)
    padding = [0] * (AXES - len(axes))
    words = [ctypes.cast(_function(kernel), ctypes.c_void_p).value or 0, inner, len(axes)]  # type: ignore[arg-type]
    words += [*(size for size, _ in axes), *padding]
    for k, view in enumerate(views):
        words += [view.slot, view.offset, *(steps[k] if steps else 0 for _, steps in axes), *padding]
        words.append(view.dtype.itemsize)
    return words + [0] * (WORDS - len(words))


def _padded(axes: list[MergedAxis], length: int) -> list[MergedAxis]:
    return axes + [(1, (0,) * len(axes[0][1]) if axes else (0,) * OPERANDS)] * (length - len(axes))


def _elementwise_axes(views: list[View]) -> list[MergedAxis]:
    """The result's adjacent axis first. Then a transposed input's, or else the longest."""
    first, *rest = _padded(merged_axes(views[0].shape, [view.strides for view in views]), 2)
    scattered = [k for k, step in enumerate(first[1]) if step > 1]
    second = max(rest, key=lambda axis: (any(axis[1][k] == 1 for k in scattered), axis[0]))
    rest.remove(second)
    return [first, second, *rest]


def _product_axes(out: View, left: View, right: View, bias: View) -> list[MergedAxis]:
    return [
        (
            out.shape[-1],
            (out.strides[-1] if out.shape[-1] > 1 else 1, 0, right.strides[-1], bias.strides[-1]),
        ),
        (out.shape[-2], (out.strides[-2], left.strides[-2], 0, bias.strides[-2])),
        (left.shape[-1], (0, left.strides[-1], right.strides[-2], 0)),
        *merged_axes(out.shape[:-2], [view.strides[:-2] for view in (out, left, right, bias)]),
    ]


def _cheaper_way_round(out: View, left: View, right: View, bias: View) -> list[View]:
    """The kernel wants adjacent columns on the right and in the result, as the transpose may have."""
    width = ctypes.c_int64.in_dll(library(), "vector_bytes").value // out.dtype.itemsize  # type: ignore[arg-type]

    def cycles(views: list[View]) -> float:
        (columns, (out_step, _, step, _)), (rows, _), (depth, (_, _, down, _)) = _product_axes(*views)[:3]
        packing = 0 if step == 1 or columns == 1 else 0.4 if down == 1 and min(columns, depth) >= 8 else 1
        vectors = math.ceil(columns / width) * max(rows, 4)
        moves = 0 if out_step == 1 else (0.4 if min(rows, columns) >= 8 else 1) * (1 + depth // 64)
        return vectors * depth / 2 + packing * depth * columns + moves * rows * columns

    def transposed(view: View) -> View:
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (view.shape, view.strides))
        return view._replace(shape=shape, strides=strides)

    return min([out, left, right, bias], [*map(transposed, (out, right, left, bias))], key=cycles)
