"""This module spares the recorder a backward pass that must repeat an earlier one.

A backward pass is most of a step's operations. If no user's code runs in it, those operations follow from the
autograd graph and from the operations that built it. So where both equal an earlier step's, the recorder
takes that step's backward operations, and the weights get that step's gradients again.

The recorded run's values are then no longer those of a real run. They matter only if Python reads one, and
`Recorder.reading_values` then has the run recorded again with every pass made.

That no user's code runs is known only from a list of the ways in which it could. So passes are copied only in
a recording that the parity check goes on to compare, step by step, with the reference loop.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raybench.lanes import compat
from raybench.lanes.compat import paused
from raybench.lanes.ir import FIRST_SLOT, Operation, views_in
from raybench.lanes.trace.recorder import Recorder
from raybench.lanes.trace.recording import Buffer
from raybench.lanes.trace.symbols import Symbol
from raybench.training.work import Work

MOST_PASSES = 4
"""So many of the latest passes are remembered, each with a copy of its gradients."""
WAYS_TO_HOOK = (
    *((Tensor, name) for name in ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")),
    (torch.autograd.graph.saved_tensors_hooks, "__enter__"),
)
"""With `Tensor.grad_fn`, the known ways to change a backward pass that do not show in its graph."""


class Graph(NamedTuple):
    """An autograd graph that this segment made, and whose nodes are all torch's own."""

    shape: list[Any]
    """Each node's type and edges, and its place in the order in which the nodes were made."""
    leaves: list[Tensor]


@dataclass
class BackwardPass:
    """One backward pass that was really made: what led to it, and what it added to its segment."""

    graph: list[Any]
    before: list[Operation]
    numbers_before: list[Any]
    places_before: list[Any]
    real_slots: set[int]
    operations: list[Operation]
    numbers: list[Any]
    buffers: list[Buffer]
    gradients: list[tuple[Tensor, int]]
    """For each leaf, a copy of its gradient and that gradient's slot."""
    flops: int


class RepeatingEngine:
    """A stand-in for autograd's engine, which passes on whatever it cannot repeat."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._engine = compat.autograd_engine()
        self._passes: list[BackwardPass] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def patches(self) -> Iterator[tuple[Any, str, Any]]:
        """Yield the owner, name and replacement of each attribute to swap while a run is recorded."""
        recorder = self._recorder

        def ending_repeats(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def function(*args: Any, **kwargs: Any) -> Any:
                recorder.may_repeat = False
                return original(*args, **kwargs)

            return function

        def grad_fn(tensor: Tensor) -> Any:
            node = compat.GRAD_FN.__get__(tensor)
            recorder.may_repeat &= node is None
            return node

        def set_data(tensor: Tensor, data: Tensor) -> None:
            recorder.hides_a_change = True
            compat.DATA.__set__(tensor, data)

        yield *compat.AUTOGRAD_ENGINE, self
        yield Tensor, "grad_fn", property(grad_fn)
        yield Tensor, "data", property(compat.DATA.__get__, set_data)
        yield from ((owner, name, ending_repeats(getattr(owner, name))) for owner, name in WAYS_TO_HOOK)

    def run_backward(self, roots: Any, slopes: Any, *options: Any, **named: Any) -> Any:
        recorder, make = self._recorder, partial(self._engine.run_backward, roots, slopes, *options, **named)
        recorder.has_trained = True
        is_plain = (
            len(roots) == 1 and named.get("accumulate_grad") and not (any(options) or named.get("inputs"))
        )
        graph = (
            recorder.may_repeat and not recorder.hides_a_change and is_plain and self._graph(*roots, *slopes)
        )
        if not graph:
            return make()
        numbers = [None if type(number) is Symbol else number for number in recorder.numbers]
        for known in self._passes:
            if (
                known.graph == graph.shape
                and known.numbers_before == numbers
                and known.before == recorder.operations
                and known.places_before == self._places(known.real_slots)
            ):
                return self._repeat(known, graph.leaves)
        return self._remember(graph, numbers, make)

    def _graph(self, loss: Any, slope: Tensor) -> Graph | None:
        root = compat.GRAD_FN.__get__(loss) if isinstance(loss, Tensor) else None
        recorder = self._recorder
        if root is None or slope.numel() != 1 or recorder.is_live(slope) or not recorder.is_live(loss):
            return None
        buffer = loss.untyped_storage().lane_buffer
        if buffer.born != recorder.segment:
            return None
        with paused():
            start = (buffer.slot, loss.storage_offset(), loss.output_nr, compat.unpatched_item(slope))
        graph = Graph([start], [])
        nodes, positions, first = [root], {root: 0, None: -1}, recorder.first_node
        for node in nodes:
            kind = type(node)
            if kind is compat.ACCUMULATE_GRAD:
                leaf = node.variable
                if leaf.grad is not None or not leaf.requires_grad or compat.has_hooks(leaf):
                    return None
                if not recorder.is_live(leaf):  # What is done to a constant is not recorded.
                    return None
                graph.leaves.append(leaf)
                graph.shape.append((leaf.shape, leaf.stride(), leaf.dtype))
                continue
            if kind not in compat.BUILT_IN_NODES or (number := compat.node_number(node) - first) < 0:
                return None
            graph.shape.extend((kind, number))
            for child, output in node.next_functions:
                if (position := positions.setdefault(child, len(nodes))) == len(nodes):
                    nodes.append(child)
                graph.shape.extend((position, output))
        return graph

    def _places(self, real_slots: set[int]) -> list[Any]:
        """Return each constant so far, and the offset of each real tensor, which its gradient depends on."""
        return [
            buffer if buffer.is_constant else slot in real_slots and offset
            for (buffer, offset), slot in self._recorder.slots.items()
        ]

    def _remember(self, graph: Graph, numbers: list[Any], make: Callable[[], Any]) -> Any:
        recorder, work = self._recorder, Work.current
        before, slots, flops = list(recorder.operations), len(recorder.slots), work.flops if work else 0
        read = views_in(tuple((operation.args, operation.kwargs) for operation in before))
        real_slots = {view.slot for view in read if view.dtype.is_floating_point}
        places = self._places(real_slots)
        result = make()
        buffers = [buffer for buffer, _ in list(recorder.slots)[slots:]]
        with paused():
            gradients = [self._own_copy(leaf.grad, FIRST_SLOT + slots) for leaf in graph.leaves]
        whole = [gradient for gradient in gradients if gradient]
        if len({slot for _, slot in whole}) == len(gradients) and all(
            buffer.is_constant or buffer.born == recorder.segment for buffer in buffers
        ):
            made = BackwardPass(
                graph=graph.shape,
                before=before,
                numbers_before=numbers,
                places_before=places,
                real_slots=real_slots,
                operations=recorder.operations[len(before) :],
                numbers=recorder.numbers[len(numbers) :],
                buffers=buffers,
                gradients=whole,
                flops=work.flops - flops if work else 0,
            )
            self._passes = [made, *self._passes[: MOST_PASSES - 1]]
        return result

    def _own_copy(self, gradient: Any, first_slot: int) -> tuple[Tensor, int] | None:
        """Copy a gradient, if it is the whole of a buffer that the pass has just made."""
        if gradient is None or gradient.layout is not torch.strided or not self._recorder.is_live(gradient):
            return None
        buffer, copy = gradient.untyped_storage().lane_buffer, gradient.clone()
        is_new = buffer.born == self._recorder.segment and buffer.slot >= first_slot
        is_whole = buffer.size == copy.nbytes and copy.stride() == gradient.stride()
        return (copy, buffer.slot) if is_new and is_whole else None

    def _repeat(self, known: BackwardPass, leaves: list[Tensor]) -> None:
        buffers = self._recorder.repeat(known.before + known.operations, known.numbers, known.buffers)
        with paused():
            for leaf, (gradient, slot) in zip(leaves, known.gradients, strict=True):
                copy: Any = gradient.clone()
                copy.untyped_storage().lane_buffer = buffers[slot]
                leaf.grad = copy
        if Work.current:
            Work.current.flops += known.flops
