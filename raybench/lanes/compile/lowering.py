"""Lowering turns one form of a recording into a routine of primitives.

It applies the rules, removes dead code and needless copies, and places temporaries in scratch memory.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raybench.lanes.compile.arrays import Literals, RoutineBuilder, Unsupported
from raybench.lanes.compile.rules import RULES, lower
from raybench.lanes.ir import (
    FIRST_SLOT,
    NUMBERS,
    SCRATCH,
    Instruction,
    Number,
    Operation,
    Routine,
    View,
    replaced,
    views_in,
)

ALIGNMENT = 64
NOT_ELEMENTWISE = {"sum", "amax", "matmul", "take", "take_wrapped"}


class Allocator:
    """An allocator of addresses. It reuses the block freed last, which is likeliest to be in the cache."""

    def __init__(self, start: int = 0) -> None:
        self.end = start
        self._free: dict[int, list[int]] = {}

    def take(self, size: int) -> int:
        if self._free.get(size):
            return self._free[size].pop()
        address = self.end
        # One more line keeps blocks of a round size from all falling into the same sets of the cache.
        self.end += size + -size % ALIGNMENT + (ALIGNMENT if size > 1024 else 0)
        return address

    def give_back(self, address: int, size: int) -> None:
        self._free.setdefault(size, []).append(address)


def routine_of(
    form: Sequence[Operation],
    local: Mapping[int, int],
    shared: Mapping[int, tuple[int, int]],
    fixed: Mapping[int, float],
    literals: Literals,
) -> tuple[Routine, int]:
    """Return the routine and the bytes of scratch that it needs.

    `local` has the size of each slot that no other segment uses. `shared` has, for each other slot, its slot
    in a call's table and its offset from there. `fixed` has each number that never varies.
    """

    def settled(number: Number) -> Any:
        value = fixed.get(number.position, number)
        return int(fixed[number.position]) if number.whole and value is not number else value

    code = RoutineBuilder(literals, FIRST_SLOT + len(local) + len(shared))
    for operation in form:
        operation = replaced(operation, Number, settled)
        done = len(code.steps)
        try:
            lower(code, replaced(operation, Number, _in_memory))
        except Unsupported:
            if operation.name in RULES:
                raise
            code.steps[done:] = [operation]
    private = {**local, **code.sizes}
    return _in_scratch(_without_copies(_without_dead(code.steps, private), code.sizes), private, shared)


def _in_memory(number: Number) -> View:
    return View(NUMBERS, 8 * number.position, (), (), torch.float64)


def _without_dead(steps: Routine, private: Mapping[int, int]) -> Routine:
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


def _without_copies(steps: Routine, temporaries: Mapping[int, int]) -> Routine:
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


def _spent_input(
    step: Instruction | Operation,
    position: int,
    last_use: Mapping[int, int],
    addresses: Mapping[int, int],
    private: Mapping[int, int],
) -> tuple[int, int] | None:
    """An input that an elementwise result can overwrite, which keeps more in the cache, and that result."""
    if isinstance(step, Operation) or step.name in NOT_ELEMENTWISE or step.out.slot in addresses:
        return None
    for view in step.inputs:
        is_spent = view.slot in addresses and last_use[view.slot] == position
        lines_up = all(other[1:] == step.out[1:] for other in step.inputs if other.slot == view.slot)
        if is_spent and lines_up and private[view.slot] == private.get(step.out.slot):
            return view.slot, step.out.slot
    return None


def _in_scratch(
    steps: Routine, private: Mapping[int, int], shared: Mapping[int, tuple[int, int]]
) -> tuple[Routine, int]:
    used = [dict.fromkeys(view.slot for view in views_in(step) if view.slot in private) for step in steps]
    last_use = {slot: position for position, slots in enumerate(used) for slot in slots}
    memory, addresses = Allocator(), dict[int, int]()
    for position, slots in enumerate(used):
        if spent := _spent_input(steps[position], position, last_use, addresses, private):
            addresses[spent[1]] = addresses[spent[0]]
            del slots[spent[0]]
        for slot in slots:
            if slot not in addresses:
                addresses[slot] = memory.take(private[slot])
        for slot in slots:
            if last_use[slot] == position:
                memory.give_back(addresses[slot], private[slot])

    places = {**shared, **{slot: (SCRATCH, address) for slot, address in addresses.items()}}

    def moved(view: View) -> View:
        slot, offset = places.get(view.slot) or (view.slot, 0)
        return View(slot, offset + view.offset, *view[2:])

    return [replaced(step, View, moved) for step in steps], memory.end
