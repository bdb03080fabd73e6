"""The base interpreter holds the lanes' memory, and has torch replay any operation that has no rule."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from raybench.lanes import compat
from raybench.lanes.compile.compiler import Program
from raybench.lanes.compile.rules import aten
from raybench.lanes.ir import NUMBERS, Number, Operation, Routine, Stage, Stream, View, replaced, views_in
from raybench.lanes.kernels.generators import LaneGenerators
from raybench.lanes.run_inputs import RunInputs

CALLS_A_TICK = 128
VARYING = (Number, Stream)
MOST_BOUND = 4096
"""For each lane, how many of torch's operations are kept with their tensors ready."""


class GuardFailed(Exception):
    """A lane computed another value than the recorded run's Python acted on. The message is that line."""


@dataclass(eq=False)
class Lane:
    """A lane is one run being replayed. When the replay ends, either `kept` or `error` is set."""

    inputs: RunInputs
    numbers: np.ndarray
    generators: LaneGenerators
    kept: np.ndarray | None = None
    error: Exception | None = None


class Interpreter:
    """An interpreter replays one program, in the memory of `width` lanes laid end to end."""

    def __init__(self, program: Program, device: torch.device, width: int) -> None:
        self.program = program
        self.memory = torch.zeros(width, program.size, dtype=torch.uint8, device=device)
        for address, data in program.constants:
            self.memory[:, address : address + len(data)] = torch.from_numpy(
                np.frombuffer(data, np.uint8).copy()
            )
        self._typed = cache(self.memory.view(-1).view)
        self._bound: dict[tuple[int, ...], tuple[Any, ...]] = {}
        self._slots: dict[int, list[int]] = {}
        self._lanes: Sequence[Lane] = ()
        self._stages = frozenset[Stage]()
        numbers = View(0, program.numbers_at, program.numbers.shape, (1,), torch.float64)
        self._loads = [
            [self.tensor(view, 0, position) for view in (numbers, *(view for _, view in program.inputs))]
            for position in range(width)
        ]

    def run(self, lanes: Sequence[Lane], stages: frozenset[Stage], tick: Callable[[], None]) -> None:
        """Replay the program for each lane, skipping the calls of any stage that is not in `stages`."""
        calls, width = len(self.program.calls), len(self.memory)
        for start in range(0, len(lanes), width):
            self.begin(lanes[start : start + width], stages)
            for first in range(0, calls, CALLS_A_TICK):
                tick()
                self.advance(first, min(first + CALLS_A_TICK, calls))
            self.collect_errors()
            kept = self.memory[:, : self.program.kept_bytes].cpu().numpy()
            for lane, row in zip(self._lanes, kept, strict=False):
                lane.kept = None if lane.error else row.copy()
        self._lanes = ()

    def begin(self, lanes: Sequence[Lane], stages: frozenset[Stage]) -> None:
        """Load as many lanes as the memory holds, or fewer."""
        self._lanes, self._stages = lanes, stages | {Stage.ALWAYS}
        for lane, (numbers, *tensors) in zip(lanes, self._loads, strict=False):
            numbers.copy_(torch.from_numpy(lane.numbers))
            for (source, _), tensor in zip(self.program.inputs, tensors, strict=True):
                if source[:2] != ("data", "test") or Stage.TEST in stages:
                    tensor.copy_(lane.inputs[source].detach())

    def advance(self, first: int, last: int) -> None:
        """Make the calls from `first` up to `last`, for the loaded lanes."""
        raise NotImplementedError

    def collect_errors(self) -> None:
        """Set the `error` of each lane for which a primitive has failed. On a GPU this needs a sync."""

    def with_routines(self, routines: list[Routine]) -> Self:
        """Return an interpreter that makes the same calls of other routines, for the same loaded lanes."""
        other = copy.copy(self)
        other.program = replace(self.program, routines=routines)
        return other

    def tensor(self, view: View, address: int, position: int) -> Tensor:
        start = position * self.program.size + address + view.offset
        return self._typed(view.dtype).as_strided(view.shape, view.strides, start // view.dtype.itemsize)

    def perform(self, operation: Operation, table: Sequence[int], lane: Lane, position: int) -> None:
        """Have torch run one operation on one lane."""
        if id(operation) not in self._slots:
            self._slots[id(operation)] = sorted({view.slot for view in views_in(operation)})
        key = (id(operation), position, *[table[slot] for slot in self._slots[id(operation)]])
        if key not in self._bound:
            if len(self._bound) >= MOST_BOUND * len(self.memory):
                self._bound.clear()
            parts = (operation.args, operation.kwargs, operation.results)
            bound = replaced(parts, View, lambda view: self.tensor(view, table[view.slot], position))
            args, kwargs, _ = parts
            self._bound[key] = (*bound, *(replaced(x, VARYING, lambda _: None) != x for x in (args, kwargs)))
        args, kwargs, results, args_vary, kwargs_vary = self._bound[key]
        if args_vary or kwargs_vary:
            numbers = lane.numbers[(table[NUMBERS] - self.program.numbers_at) // 8 :]
            fill = partial(_value, numbers, lane)
            args = replaced(args, VARYING, fill) if args_vary else args
            kwargs = replaced(kwargs, VARYING, fill) if kwargs_vary else kwargs
        if "." not in operation.name:
            getattr(lane.generators, operation.name)(*results, **dict(kwargs))
            return
        call = _call_on_host if operation.on_host else _call
        made = call(compat.function_of(aten(operation.name)), args, kwargs)
        values = made if isinstance(made, tuple | list) else () if made is None else (made,)
        for result, value in zip(results, values, strict=True):
            if isinstance(result, Tensor) and result.shape == value.shape:
                if result is not value:
                    result.copy_(value)
            elif result is not None and (isinstance(result, Tensor) or result != value):
                raise GuardFailed(operation.line)


def _value(numbers: np.ndarray, lane: Lane, item: Number | Stream) -> Any:
    if isinstance(item, Stream):
        return lane.generators.own
    return int(numbers[item.position]) if item.whole else float(numbers[item.position])


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **dict(kwargs))


def _call_on_host(function: Any, args: Any, kwargs: Any) -> Any:
    """A model is initialised on the CPU, whose generator gives other draws than a GPU's."""
    copies = []

    def to_host(tensor: Tensor) -> Tensor:
        copies.append((tensor, tensor.to("cpu", copy=True)))
        return copies[-1][1]

    made = _call(function, *replaced((args, kwargs), Tensor, to_host))
    for tensor, on_host in copies:
        if compat.was_written(on_host):
            tensor.copy_(on_host)
    return made
