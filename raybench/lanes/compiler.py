"""Turning a recording into a program: plain data that says what every run of its kind does, byte by byte."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raybench.lanes.arrays import Literals
from raybench.lanes.given import Source
from raybench.lanes.ledger import Ledger
from raybench.lanes.lowering import Memory, routine_of
from raybench.lanes.recording import Buffer, Recording, Stage, Stretch
from raybench.lanes.symbols import Formulas, Symbol
from raybench.lanes.views import FIRST_SLOT, Routine, View
from raybench.lanes.worth import check_memory

SPARE_BYTES = 256
"""The native kernel reads whole vectors, and so a little past the end."""


class Call(NamedTuple):
    routine: int
    table: tuple[int, ...]
    """The address of each slot."""
    stage: Stage


@dataclass(eq=False)
class Program:
    routines: list[Routine]
    calls: list[Call]
    size: int
    """The bytes of one lane's memory, which starts with the kept results."""
    kept_bytes: int
    constants: list[tuple[int, bytes]]
    inputs: list[tuple[Source, View]]
    numbers_at: int
    numbers: np.ndarray
    """Every call's numbers, as the recorded run had them."""
    symbolic: tuple[list[int], list[int]]
    """Which of those differ between runs, and their formulas."""
    formulas: Formulas
    ledger: Ledger
    stages: frozenset[Stage]
    optional: frozenset[Stage]

    def serves(self, stages: frozenset[Stage]) -> bool:
        return self.stages - self.optional <= stages <= self.stages

    def numbers_from(self, values: list[Any]) -> np.ndarray:
        numbers = self.numbers.copy()
        numbers[self.symbolic[0]] = [values[formula] for formula in self.symbolic[1]]
        return numbers


def compile_program(
    recording: Recording,
    formulas: Formulas,
    ledger: Ledger,
    stages: frozenset[Stage],
    optional: frozenset[Stage],
) -> Program:
    stretches, literals = recording.stretches, Literals()
    routines, routine_at, scratch_bytes = _routines(recording, literals)
    numbers = [number for stretch in stretches for number in stretch.numbers]
    symbolic = [position for position, number in enumerate(numbers) if type(number) is Symbol]

    memory = Memory()
    memory.take(recording.kept_bytes)
    scratch_at, literals_at, numbers_at = map(
        memory.take, (scratch_bytes, len(literals.data), 8 * len(numbers))
    )
    loaded = [*recording.constants.values(), *(buffer for _, buffer, _ in recording.inputs)]
    addresses = {buffer: memory.take(buffer.size) for buffer in loaded}
    calls, row = [], numbers_at
    for position, stretch in enumerate(stretches):
        table = _addresses(stretch, position, addresses, memory)
        calls.append(Call(routine_at[position], (scratch_at, literals_at, row, *table), stretch.stage))
        row += 8 * len(stretch.numbers)
        if any(buffer.born == position < buffer.last_use for buffer, _ in stretch.slots):
            optional -= {stretch.stage}

    check_memory(memory.end)
    return Program(
        routines=routines,
        calls=calls,
        size=memory.end + SPARE_BYTES,
        kept_bytes=recording.kept_bytes,
        constants=[
            (literals_at, bytes(literals.data)),
            *((addresses[buffer], data) for data, buffer in recording.constants.items()),
        ],
        inputs=[
            (source, view._replace(offset=addresses[buffer])) for source, buffer, view in recording.inputs
        ],
        numbers_at=numbers_at,
        numbers=np.array([n.value if type(n) is Symbol else n for n in numbers], dtype=np.float64),
        symbolic=(symbolic, [numbers[position].formula for position in symbolic]),
        formulas=formulas,
        ledger=ledger,
        stages=stages,
        optional=optional,
    )


def _is_local(buffer: Buffer, position: int) -> bool:
    return buffer.born == position == buffer.last_use and buffer.kept_at is None


def _routines(recording: Recording, literals: Literals) -> tuple[list[Routine], dict[int, int], int]:
    """One routine for all the stretches that have a form and its local buffers in common."""
    alike = defaultdict(list)
    for position, stretch in enumerate(recording.stretches):
        slots = enumerate(stretch.slots, FIRST_SLOT)
        local = tuple((slot, buffer.size) for slot, (buffer, _) in slots if _is_local(buffer, position))
        alike[stretch.form, local].append(position)
    forms = list(recording.forms)
    routines: list[Routine] = []
    routine_at, most_scratch = {}, 0
    for (form, local), positions in alike.items():
        members = [recording.stretches[position] for position in positions]
        fixed = {
            position: column[0]
            for position, column in enumerate(zip(*(member.numbers for member in members), strict=True))
            if not any(type(number) is Symbol for number in column) and len(set(column)) == 1
        }
        slot_count = FIRST_SLOT + len(members[0].slots)
        routine, scratch = routine_of(forms[form], slot_count, dict(local), fixed, literals)
        routine_at.update(dict.fromkeys(positions, len(routines)))
        routines.append(routine)
        most_scratch = max(most_scratch, scratch)
    return routines, routine_at, most_scratch


def _addresses(stretch: Stretch, position: int, addresses: dict[Buffer, int], memory: Memory) -> list[int]:
    table = []
    for buffer, offset in stretch.slots:
        if buffer.kept_at is not None:
            table.append(buffer.kept_at)
        elif _is_local(buffer, position):
            table.append(0)
        else:
            if buffer not in addresses:
                addresses[buffer] = memory.take(buffer.size)
            table.append(addresses[buffer] + offset)
    for buffer, _ in reversed(stretch.slots):
        if 0 <= buffer.born < position == buffer.last_use and buffer in addresses:
            memory.give_back(addresses.pop(buffer), buffer.size)
    return table
