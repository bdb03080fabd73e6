"""The `batched` kernel runs each primitive as one call of torch over all the lanes. It needs no compiler."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor

from raybench.lanes.compile.compiler import Call, Program
from raybench.lanes.compile.lowering import ALIGNMENT
from raybench.lanes.compile.rules import aten
from raybench.lanes.ir import Instruction, Operation, Routine, Stage, View
from raybench.lanes.kernels.graphs import Graphed, Launch
from raybench.lanes.kernels.interpreter import Interpreter, Lane

SAME_IN_TORCH = (
    *("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "floor"),
    *("pow", "add", "sub", "mul", "div", "maximum", "minimum", "lerp", "sign", "lt", "le", "eq", "ne"),
)
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in SAME_IN_TORCH},
    "copy": lambda a, out: out.copy_(a),
    "fma": lambda a, b, c, out: torch.addcmul(c, a, b, out=out),
    "where": lambda a, b, c, out: torch.where(_unexpanded(a) != 0, b, c, out=out),
    "gate": lambda a, b, out: torch.ops.aten.threshold_backward.grad_input(b, a, 0, grad_input=out),
    "sigmoid_backward": lambda a, b, out: torch.ops.aten.sigmoid_backward.grad_input(a, b, grad_input=out),
    "tanh_backward": lambda a, b, out: torch.ops.aten.tanh_backward.grad_input(a, b, grad_input=out),
    "gelu": lambda a, out: out.copy_(a * _normal_cdf(a)),
    "gelu_backward": lambda a, b, out: torch.mul(a, _normal_cdf(b) + b * _normal_density(b), out=out),
    "blend": torch.lerp,
    "lerp_square": lambda a, b, c, out: torch.addcmul(a * (1 - _unexpanded(c)), c * b, b, out=out),
    "div_root": lambda a, b, c, out: torch.div(a, b.sqrt().add_(c), out=out),
    "sum": lambda a, out: torch.sum(a, -1, out=out),
    "amax": lambda a, out: torch.amax(a, -1, out=out),
    "dot": lambda a, b, out: torch.sum(a * b, -1, out=out),
    "matmul": lambda a, b, bias, out: _product(a, b, bias, out),
}
"""With `take` below, all that a kernel must do. Operands come already broadcast to one shape."""

USES_FOR_A_GRAPH = 4


def _unexpanded(x: Tensor) -> Tensor:
    return x.as_strided(
        [size if step else 1 for size, step in zip(x.shape, x.stride(), strict=True)], x.stride()
    )


def _product(a: Tensor, b: Tensor, bias: Tensor, out: Tensor) -> None:
    """A CPU's BLAS rounds by where a matrix starts, and torch lays the lanes of a copy end to end."""
    copied = (out,) if out.ndim == 3 else (a, b, out)
    if not out.is_cpu or all(x.nbytes // len(x) % ALIGNMENT == 0 for x in copied):
        torch.add(a @ b, bias, out=out)
    elif out.ndim == 3:
        torch.bmm(a, b, out=out).add_(bias)
    else:
        for left, right, added, lane in zip(a, b, bias, out, strict=True):
            torch.add(left @ right, added, out=lane)


def _normal_cdf(x: Tensor) -> Tensor:
    return (x * math.sqrt(0.5)).erf_().add_(1).mul_(0.5)


def _normal_density(x: Tensor) -> Tensor:
    return x.square().mul_(-0.5).exp_().div_(math.sqrt(math.tau))


def take(source: Tensor, index: Tensor, out: Tensor, *, wrap: bool, lost: Tensor) -> None:
    """A bad index marks its own lane as lost. Raising would stop the others, and need a sync."""
    limit = source.shape[-1]
    index = torch.where(index < 0, index + limit, index) if wrap else index
    safe = index.clamp(0, limit - 1)
    lost |= (safe != index).reshape(len(lost), -1).any(1)
    torch.gather(source, -1, safe.unsqueeze(-1), out=out.unsqueeze(-1))


class BatchedInterpreter(Interpreter):
    """An interpreter that gives every tensor a leading axis of lanes, and uses CUDA graphs on a GPU."""

    def __init__(self, program: Program, device: torch.device, lanes: int) -> None:
        # Torch takes other paths, with other rounding, for an axis of length 1.
        super().__init__(program, device, max(2, lanes))
        self._lost = torch.zeros(len(self.memory), dtype=torch.bool, device=device)
        self._launches: dict[tuple[int, ...], Launch] = {}
        self._plan = [self._bind_call(call) for call in program.calls]
        if device.type == "cuda":
            self.use_graphs(Graphed)

    def advance(self, first: int, last: int) -> None:
        for number, call in enumerate(self.program.calls[first:last], first):
            if call.stage in self._stages:
                for launch in self._plan[number] if self._plan else self._bind_call(call):
                    launch()

    def collect_errors(self) -> None:
        for lane, lost in zip(self._lanes, self._lost.tolist(), strict=False):
            lane.error = lane.error or (IndexError("an index is out of range") if lost else None)
        self._lost.zero_()

    def begin(self, lanes: Sequence[Lane], stages: frozenset[Stage]) -> None:
        super().begin(lanes, stages)
        self._lost.zero_()

    def with_routines(self, routines: list[Routine]) -> Self:
        other = super().with_routines(routines)
        other._plan, other._launches = [], {}
        return other

    def _bind_call(self, call: Call) -> list[Launch]:
        return [
            self._bind(step, call.table)
            if isinstance(step, Instruction)
            else partial(self._each, step, call.table)
            for step in self.program.routines[call.routine]
        ]

    def _bind(self, step: Instruction, table: Sequence[int]) -> Launch:
        key = (id(step), table[step.out.slot], *[table[view.slot] for view in step.inputs])
        if key not in self._launches:
            out, *inputs = (self._across_lanes(view, table[view.slot]) for view in (step.out, *step.inputs))
            function = PRIMITIVES.get(step.name) or partial(take, wrap=step.name != "take", lost=self._lost)
            self._launches[key] = partial(function, *inputs, out=out)
        return self._launches[key]

    def _across_lanes(self, view: View, address: int) -> Tensor:
        lane_stride = self.program.size // view.dtype.itemsize
        wide = view._replace(shape=(len(self.memory), *view.shape), strides=(lane_stride, *view.strides))
        return self.tensor(wide, address, 0)

    def _each(self, operation: Operation, table: Sequence[int]) -> None:
        random = "." not in operation.name or torch.Tag.nondeterministic_seeded in aten(operation.name).tags
        for position, lane in enumerate(self._lanes):
            if lane.error:
                continue
            try:
                if random:
                    with lane.generators.turn():
                        self.perform(operation, table, lane, position)
                else:
                    self.perform(operation, table, lane, position)
            except Exception as error:
                lane.error = error

    def use_graphs(self, graphed: Callable[[Sequence[Launch], Tensor], Launch]) -> None:
        """Join each unbroken series of launches that recur at the same addresses into one."""
        primitives = set(self._launches.values())
        uses = Counter(launch for launches in self._plan for launch in launches if launch in primitives)
        graphs: dict[tuple[Launch, ...], Launch] = {}
        for launches in self._plan:
            joined: list[Launch] = []
            for recurs, group in groupby(launches, lambda launch: uses[launch] >= USES_FOR_A_GRAPH):
                series = tuple(group)
                if recurs and len(series) > 1:
                    joined.append(
                        graphs.get(series) or graphs.setdefault(series, graphed(series, self.memory))
                    )
                else:
                    joined += series
            launches[:] = joined
