"""These passes remove the work that a routine does not need: dead code, copies and repeated results.

`private` has the size of each slot that only this routine uses. Any two other slots may share memory.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from raybench.lanes.compile.layouts import covers
from raybench.lanes.ir import FIRST_SLOT, NOT_ELEMENTWISE, Instruction, Operation, Routine, View, views_in


def without_dead(steps: Routine, private: Mapping[int, int]) -> Routine:
    """Drop each instruction whose result nothing reads."""
    read: set[int] = set()
    alive: Routine = []
    for step in reversed(steps):
        if isinstance(step, Operation):
            read.update(view.slot for view in views_in(step))
        elif step.out.slot in private and step.out.slot not in read:
            continue
        else:
            read.update(view.slot for view in step.inputs)
        alive.append(step)
    return alive[::-1]


def without_copies(steps: Routine, temporaries: Mapping[int, int]) -> Routine:
    """A rule's result is computed in a temporary and then copied. Compute it in place instead."""
    uses = Counter(view.slot for view in views_in(tuple(steps)))
    kept: Routine = []
    for step in steps:
        last = kept[-1] if kept else None
        if isinstance(step, Instruction) and step.name == "copy" and isinstance(last, Instruction):
            source = step.inputs[0]
            if source.slot in temporaries and uses[source.slot] == 2 and source.dtype == step.out.dtype:
                target = _laid_over(last.out, source, step.out)
                if target and not (
                    last.name in NOT_ELEMENTWISE and target.slot in {v.slot for v in last.inputs}
                ):
                    kept[-1] = last._replace(out=target)
                    continue
        kept.append(step)
    return kept


def _laid_over(made: View, source: View, target: View) -> View | None:
    """`target` in the shape of `made`, if `source` is `made` but for axes of length 1."""

    def long_axes(view: View) -> list[tuple[int, int]]:
        return [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] != 1]

    if made[:2] != source[:2] or long_axes(made) != long_axes(source):
        return None
    strides = (stride for _, stride in long_axes(target))
    return target._replace(
        shape=made.shape, strides=tuple(next(strides) if n != 1 else 0 for n in made.shape)
    )


def without_repeats(steps: Routine, private: Mapping[int, int]) -> Routine:
    """Read a slot's final contents from an earlier slot that ends up with the same.

    This is value numbering. It lets a backward pass use what the forward pass has already computed.
    """
    written = [[step.out] if isinstance(step, Instruction) else views_in(step) for step in steps]
    last_write = {view.slot: position for position, views in enumerate(written) for view in views}
    values: dict[int, Hashable] = {}
    numbers: dict[tuple[Any, ...], int] = {}
    holders: dict[tuple[Hashable, int], int] = {}
    instead: dict[int, int] = {}
    shared_writes, result = 0, Routine()

    def value(view: View) -> Any:
        if view.slot in private:
            return values.get(view.slot)
        return view.slot, shared_writes if view.slot >= FIRST_SLOT else None

    for position, step in enumerate(steps):
        number: Hashable = position
        if isinstance(step, Instruction):
            out, source = step.out, step.inputs[0]
            is_whole_copy = step.name == "copy" and covers(out, private) and covers(source, private)
            if is_whole_copy and _walk_alike(out, source) and source.slot in values:
                number = values[source.slot]
            else:
                key = (step.name, *[(value(view), view[1:]) for view in (out, *step.inputs)])
                number = numbers.setdefault(key, position)
            step = step._replace(inputs=tuple(View(instead.get(v.slot, v.slot), *v[1:]) for v in step.inputs))
        result.append(step)
        for slot, *_ in written[position]:
            if slot not in private:
                shared_writes += 1
            elif isinstance(step, Operation):
                values[slot] = object()  # What torch leaves there equals nothing else.
            else:
                values[slot] = number
                if last_write[slot] == position:
                    instead[slot] = holders.setdefault((number, private[slot]), slot)
    return result


def _walk_alike(one: View, other: View) -> bool:
    steps = zip(one.shape, one.strides, other.strides, strict=True)
    return one.dtype == other.dtype and all(a == b or size == 1 for size, a, b in steps)
