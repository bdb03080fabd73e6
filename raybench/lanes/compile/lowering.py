"""Lowering turns one form of a recording into a routine of primitives.

It applies the rules, simplifies the result, and places temporaries in scratch memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raybench.lanes.compile.arrays import Literals, RoutineBuilder, Unsupported
from raybench.lanes.compile.layouts import with_matching_layouts
from raybench.lanes.compile.redundancy import without_copies, without_dead, without_repeats
from raybench.lanes.compile.rules import RULES, lower
from raybench.lanes.ir import (
    FIRST_SLOT,
    NOT_ELEMENTWISE,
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
    steps = without_copies(without_dead(code.steps, private), code.sizes)
    steps = without_dead(without_repeats(with_matching_layouts(steps, private), private), private)
    return _in_scratch(steps, private, shared)


def _in_memory(number: Number) -> View:
    return View(NUMBERS, 8 * number.position, (), (), torch.float64)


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

    placed = [replaced(step, View, moved) for step in steps]
    return [step for step in placed if step.name != "copy" or step.inputs[0] != step.out], memory.end
