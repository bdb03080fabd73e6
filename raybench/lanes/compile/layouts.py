"""This pass chooses the order in which the axes of a routine's temporaries lie in memory.

An elementwise primitive is several times slower if its operands lie in different orders. So a result is laid
out like the first input, and the order that suits a convolution carries on through the layers after it.
"""

from collections import defaultdict
from collections.abc import Mapping

from raybench.lanes.ir import (
    NOT_ELEMENTWISE,
    Instruction,
    Operation,
    Routine,
    View,
    merged_axes,
    views_in,
)

Runs = list[tuple[int, tuple[int, ...]]]
"""The axes of a buffer, innermost first, each as its length and its strides before and after a change."""


def covers(view: View, private: Mapping[int, int]) -> bool:
    """Return whether a view has each byte of a private slot exactly once."""
    if view.offset or view.slot not in private:
        return False
    size = 1
    for stride, length in sorted(zip(view.strides, view.shape, strict=True)):
        if length != 1 and stride != size:
            return False
        size *= length
    return size * view.dtype.itemsize == private[view.slot]


def with_matching_layouts(steps: Routine, private: Mapping[int, int]) -> Routine:
    """Lay out each elementwise result, and each product that goes into it, like its first input."""
    steps, uses = list(steps), defaultdict[int, list[int]](list)
    for position, step in enumerate(steps):
        for slot in {view.slot for view in views_in(step)}:
            uses[slot].append(position)
    for position in range(len(steps)):
        step = steps[position]
        if isinstance(step, Operation) or step.name in NOT_ELEMENTWISE:
            continue
        axes = [axis for axis, length in enumerate(step.out.shape) if length != 1]
        leader = next((view for view in step.inputs if all(view.strides[axis] for axis in axes)), None)
        if leader is None or len(axes) < 2:
            continue
        order = sorted(axes, key=leader.strides.__getitem__)
        others = {view.slot: view for view in (step.out, *step.inputs) if view.slot != leader.slot}
        for slot, view in others.items():
            if sorted(axes, key=view.strides.__getitem__) != order and covers(view, private):
                first, *later = uses[slot]
                if first == position or (steps[first].name == "matmul" and later[0] == position):
                    _reorder(steps, uses[slot], view, order)
    return steps


def _reorder(steps: Routine, positions: list[int], whole: View, order: list[int]) -> None:
    """Put a buffer's axes in another order, if strides can then still describe every view of it."""
    strides, size = [0] * len(whole.shape), 1
    for axis in order:
        strides[axis], size = size, size * whole.shape[axis]
    runs, changed = merged_axes(whole.shape, [whole.strides, strides]), {}
    for position in positions:
        step = steps[position]
        if isinstance(step, Operation):
            return
        views = []
        for view in (step.out, *step.inputs):
            moved = view if view.slot != whole.slot else _moved(view, runs)
            if moved is None or (view.slot == whole.slot and view.dtype != whole.dtype):
                return
            views.append(moved)
        if step.name == "matmul" and not all(map(_suits_a_product, (step.out, *step.inputs), views)):
            return
        changed[position] = Instruction(step.name, views[0], tuple(views[1:]))
    for position, step in changed.items():
        steps[position] = step


def _suits_a_product(before: View, after: View) -> bool:
    """A product wants adjacent rows or columns, and needs its bias to stay as it is."""
    return before == after or (1 in after.strides[-2:] and 0 not in after.strides[-2:])


def _moved(view: View, runs: Runs) -> View | None:
    """Return the view of the same elements after the change, or None if one of its axes would be broken."""
    start = view.offset // view.dtype.itemsize
    reached = [start // before % length for length, (before, _) in runs]
    offset = sum(index * after for index, (_, (_, after)) in zip(reached, runs, strict=True))
    strides = []
    for length, stride in zip(view.shape, view.strides, strict=True):
        if length == 1 or not stride:
            strides.append(0)
            continue
        run = max(k for k, (_, (before, _)) in enumerate(runs) if before <= stride)
        size, (before, after) = runs[run]
        reached[run] += stride // before * (length - 1)
        if stride % before or reached[run] >= size:
            return None
        strides.append(stride // before * after)
    return view._replace(offset=offset * view.dtype.itemsize, strides=tuple(strides))
