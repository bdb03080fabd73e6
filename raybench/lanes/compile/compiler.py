"""This module groups a recording's segments into routines and lays out the memory of a lane."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raybench.lanes.compile.arrays import Literals
from raybench.lanes.compile.lowering import Allocator, routine_of
from raybench.lanes.ir import FIRST_SLOT, Routine, Stage, View
from raybench.lanes.output_layout import OutputLayout
from raybench.lanes.run_inputs import InputKey
from raybench.lanes.run_state import StatePath
from raybench.lanes.size_limits import check_memory
from raybench.lanes.trace.formulas import Formulas
from raybench.lanes.trace.recording import Buffer, Recording, Segment
from raybench.lanes.trace.symbols import Symbol

SPARE_BYTES = 256
"""The native kernel reads whole vectors, and so a little past the end."""
NOISE_BYTES = 12 * 4096
"""Room for the random factors of `jitter`."""


class Call(NamedTuple):
    """A call runs one routine on the addresses in its table. There is one for each recorded segment."""

    routine: int
    table: tuple[int, ...]
    """The address of each slot."""
    stage: Stage


@dataclass(eq=False)
class Program:
    """A program is a compiled run, which any run that passes its guards can replay.

    It is plain data, so it can be pickled and shared between processes, and it suits either kernel.
    """

    routines: list[Routine]
    calls: list[Call]
    size: int
    """The bytes of one lane's memory, which starts with the kept results."""
    kept_bytes: int
    noise_at: int
    state_at: int
    """From here on lies all that one call changes and a later one reads."""
    constants: list[tuple[int, bytes]]
    inputs: list[tuple[InputKey, View]]
    numbers_at: int
    numbers: np.ndarray
    """Every call's numbers, as the recorded run had them."""
    symbolic: tuple[list[int], list[int]]
    """Which of those differ between runs, and their formulas."""
    formulas: Formulas
    outputs: OutputLayout
    stages: frozenset[Stage]
    optional: frozenset[Stage]

    def serves(self, stages: frozenset[Stage]) -> bool:
        return self.stages - self.optional <= stages <= self.stages

    def numbers_from(self, values: list[Any]) -> np.ndarray:
        numbers = self.numbers.copy()
        numbers[self.symbolic[0]] = [values[formula] for formula in self.symbolic[1]]
        return numbers


def compile_program(recording: Recording) -> Program:
    """Compile a recording, or raise `Refused` if a lane would need too much memory."""
    segments, literals, optional = recording.segments, Literals(), recording.optional
    routines, routine_at, scratch_bytes = _routines(recording, literals)
    numbers = [number for segment in segments for number in segment.numbers]
    symbolic = [position for position, number in enumerate(numbers) if type(number) is Symbol]

    memory = Allocator()
    memory.take(recording.kept_bytes)
    scratch_at, literals_at, noise_at, numbers_at = map(
        memory.take, (scratch_bytes, len(literals.data), NOISE_BYTES, 8 * len(numbers))
    )
    loaded = [*recording.constants.values(), *(buffer for _, buffer, _ in recording.inputs)]
    addresses = {buffer: memory.take(buffer.size) for buffer in loaded if not buffer.written}
    state_at = memory.end
    addresses |= {buffer: memory.take(buffer.size) for buffer in loaded if buffer.written}
    stretches = recording.outputs.stretches
    states = {stretch.end: state for stretch, state in zip(stretches, recording.states, strict=True)}
    places: dict[int, dict[StatePath, View]] = {}
    calls, row = [], numbers_at
    for position, segment in enumerate(segments):
        table = _addresses(segment, position, addresses, memory)
        calls.append(Call(routine_at[position], (scratch_at, literals_at, row, *table), segment.stage))
        row += 8 * len(segment.numbers)
        if any(buffer.born == position < buffer.last_use for buffer, _ in segment.slots):
            optional -= {segment.stage}
        if position + 1 in states:
            places[position + 1] = {
                path: view._replace(offset=addresses[buffer] + view.offset)
                for path, (buffer, view) in states[position + 1].items()
                if buffer in addresses
            }
    stretches[:] = [stretch._replace(state=places[stretch.end]) for stretch in stretches]

    check_memory(memory.end)
    return Program(
        routines=routines,
        calls=calls,
        size=memory.end + SPARE_BYTES,
        kept_bytes=recording.kept_bytes,
        noise_at=noise_at,
        state_at=state_at,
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
        formulas=recording.formulas,
        outputs=recording.outputs,
        stages=recording.stages,
        optional=optional,
    )


def _is_local(buffer: Buffer, position: int) -> bool:
    return buffer.born == position == buffer.last_use and buffer.kept_at is None


def _routines(recording: Recording, literals: Literals) -> tuple[list[Routine], dict[int, int], int]:
    """Make one routine for all the segments that have the same form and the same local buffers."""
    alike = defaultdict(list)
    for position, segment in enumerate(recording.segments):
        slots = enumerate(segment.slots, FIRST_SLOT)
        local = tuple((slot, buffer.size) for slot, (buffer, _) in slots if _is_local(buffer, position))
        alike[segment.form, local].append(position)
    forms = list(recording.forms)
    routines: list[Routine] = []
    routine_at, most_scratch = {}, 0
    for (form, local), positions in alike.items():
        members = [recording.segments[position] for position in positions]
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


def _addresses(segment: Segment, position: int, addresses: dict[Buffer, int], memory: Allocator) -> list[int]:
    table = []
    for buffer, offset in segment.slots:
        if buffer.kept_at is not None:
            table.append(buffer.kept_at)
        elif _is_local(buffer, position):
            table.append(0)
        else:
            if buffer not in addresses:
                addresses[buffer] = memory.take(buffer.size)
            table.append(addresses[buffer] + offset)
    for buffer, _ in reversed(segment.slots):
        if 0 <= buffer.born < position == buffer.last_use and buffer in addresses:
            memory.give_back(addresses.pop(buffer), buffer.size)
    return table
