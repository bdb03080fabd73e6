"""What both kernels share: a lane's memory, and replaying an operation that has no rule through torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raybench.lanes.compiler import Program
from raybench.lanes.given import Given
from raybench.lanes.randomness import Streams
from raybench.lanes.recording import Stage
from raybench.lanes.rules import aten
from raybench.lanes.views import NUMBERS, Number, Operation, Stream, View, replaced, views_in

CALLS_A_TICK = 128


class Strayed(Exception):
    """A lane's Python would have gone another way than the recorded run's, at the line given."""


@dataclass(eq=False)
class Lane:
    """A run being replayed. It ends with either `kept` or `error`."""

    given: Given
    numbers: np.ndarray
    streams: Streams
    kept: np.ndarray | None = None
    error: Exception | None = None


class Machine:
    """Replays one program, on the memory of `width` lanes laid end to end."""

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
        numbers = View(0, program.numbers_at, program.numbers.shape, (1,), torch.float64)
        self._loads = [
            [self.tensor(view, 0, position) for view in (numbers, *(view for _, view in program.inputs))]
            for position in range(width)
        ]

    def run(self, lanes: Sequence[Lane], stages: frozenset[Stage], tick: Callable[[], None]) -> None:
        raise NotImplementedError

    def tensor(self, view: View, address: int, position: int) -> Tensor:
        start = position * self.program.size + address + view.offset
        return self._typed(view.dtype).as_strided(view.shape, view.strides, start // view.dtype.itemsize)

    def load(self, lane: Lane, position: int, stages: frozenset[Stage]) -> None:
        numbers, *inputs = self._loads[position]
        numbers.copy_(torch.from_numpy(lane.numbers))
        for (source, _), tensor in zip(self.program.inputs, inputs, strict=True):
            if source[:2] != ("data", "test") or Stage.TEST in stages:
                tensor.copy_(lane.given[source].detach())

    def perform(self, operation: Operation, table: Sequence[int], lane: Lane, position: int) -> None:
        """Have torch run one operation on one lane."""
        if "." not in operation.name:
            getattr(lane.streams, operation.name)(**dict(operation.kwargs))
            return
        if id(operation) not in self._slots:
            self._slots[id(operation)] = sorted({view.slot for view in views_in(operation)})
        key = (id(operation), position, *[table[slot] for slot in self._slots[id(operation)]])
        if key not in self._bound:
            parts = (operation.args, operation.kwargs, operation.results)
            bound = replaced(parts, View, lambda view: self.tensor(view, table[view.slot], position))
            self._bound[key] = (*bound, replaced(parts, Number | Stream, lambda _: None) != parts)
        args, kwargs, results, varies = self._bound[key]
        if varies:
            numbers = lane.numbers[(table[NUMBERS] - self.program.numbers_at) // 8 :]
            args, kwargs = replaced((args, kwargs), Number | Stream, lambda item: _value(item, numbers, lane))
        call = _call_on_host if operation.on_host else _call
        made = call(aten(operation.name)._op, args, kwargs)
        values = made if isinstance(made, tuple | list) else () if made is None else (made,)
        for result, value in zip(results, values, strict=True):
            if isinstance(result, Tensor) and result.shape == value.shape:
                if result is not value:
                    result.copy_(value)
            elif result is not None and (isinstance(result, Tensor) or result != value):
                raise Strayed(operation.line)


def _value(item: Number | Stream, numbers: np.ndarray, lane: Lane) -> Any:
    if isinstance(item, Stream):
        return lane.streams.own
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
    for tensor, copy in copies:
        if copy._version:
            tensor.copy_(copy)
    return made
