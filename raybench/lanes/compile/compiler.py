"""This module groups a recording's segments into routines and lays out the memory of a lane."""

from array import array
from collections import defaultdict
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from raybench.lanes.compile.arrays import Literals
from raybench.lanes.compile.lowering import Allocator, routine_of
from raybench.lanes.ir import FIRST_SLOT, FIXED, Routine, Stage, View
from raybench.lanes.output_layout import OutputLayout
from raybench.lanes.run_inputs import InputKey
from raybench.lanes.run_state import StatePath
from raybench.lanes.size_limits import check_memory
from raybench.lanes.trace.formulas import Formulas
from raybench.lanes.trace.recording import KEPT, Buffer, Place, Recording

SPARE_BYTES = 256
"""The native kernel reads whole vectors, and so a little past the end."""
NOISE_BYTES = 12 * 4096
"""Room for the random factors of `jitter`."""

Groups = dict[
    tuple[int, tuple[tuple[int, int], ...], tuple[int, ...]], tuple[list[int], MutableSequence[int]]
]
"""Segments share a routine if they have the same form, sizes of local slots and other slots. Each such group
has the positions of its segments, and the addresses of those other slots, one segment after another."""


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
    state: slice
    """The addresses of all that one call changes and a later one reads."""
    constants: list[tuple[int, bytes]]
    inputs: list[tuple[InputKey, View]]
    numbers_at: int
    numbers: np.ndarray
    """Every call's numbers, as the recorded run had them."""
    symbolic: tuple[np.ndarray, np.ndarray]
    """Which of those differ between runs, and their formulas."""
    formulas: Formulas
    outputs: OutputLayout
    stages: frozenset[Stage]
    optional: frozenset[Stage]

    def serves(self, stages: frozenset[Stage]) -> bool:
        return self.stages - self.optional <= stages <= self.stages

    def numbers_from(self, values: list[Any]) -> np.ndarray:
        numbers = self.numbers.copy()
        numbers[self.symbolic[0]] = [*map(values.__getitem__, self.symbolic[1].tolist())]
        return numbers


def compile_program(recording: Recording) -> Program:
    """Compile a recording, or raise `Refused` if a lane would need too much memory."""
    numbers, formulas = np.array(recording.numbers), np.array(recording.number_formulas)
    memory, literals = Allocator(), Literals()
    kept_at, noise_at, numbers_at = map(memory.take, (recording.kept_bytes, NOISE_BYTES, numbers.nbytes))
    loaded = [*recording.constants.values(), *(buffer for _, buffer, _ in recording.inputs)]
    addresses = {KEPT: kept_at} | {
        buffer: memory.take(buffer.size) for buffer in loaded if not buffer.written
    }
    state_at = memory.end
    addresses |= {buffer: memory.take(buffer.size) for buffer in loaded if buffer.written}
    groups = _place_segments(recording, addresses, memory)
    state = slice(state_at, memory.end)

    forms, segments = list(recording.forms), recording.segments
    starts = np.cumsum([0, *(segment.numbers for segment in segments)])
    routines, varying, scratch_bytes = list[Routine](), list[np.ndarray](), 0
    for (form, local, slots), (positions, rows) in groups.items():
        own = starts[positions, None] + np.arange(segments[positions[0]].numbers)
        is_fixed = _is_constant(numbers[own].view(np.int64)) & (formulas[own] < 0).all(0)
        fixed = {int(k): float(numbers[own[0, k]]) for k in is_fixed.nonzero()[0]}
        shared, columns = _shared_slots(slots, np.array(rows).reshape(len(positions), len(slots)))
        routine, scratch = routine_of(forms[form], dict(local), shared, fixed, literals)
        routines.append(routine)
        varying.append(columns)
        scratch_bytes = max(scratch_bytes, scratch)
    # The allocator would hand out freed blocks of the state, which earlier calls still use.
    tail = Allocator(memory.end)
    scratch_at, literals_at = tail.take(scratch_bytes), tail.take(len(literals.data))
    check_memory(tail.end)

    calls: dict[int, Call] = {}
    for number, ((positions, _), columns) in enumerate(zip(groups.values(), varying, strict=True)):
        for position, row in zip(positions, columns.tolist(), strict=True):
            table = (0, scratch_at, literals_at, numbers_at + 8 * int(starts[position]), *row)
            calls[position] = Call(number, table, segments[position].stage)
    return Program(
        routines=routines,
        calls=[calls[position] for position in range(len(calls))],
        size=tail.end + SPARE_BYTES,
        kept_bytes=recording.kept_bytes,
        noise_at=noise_at,
        state=state,
        constants=[
            (literals_at, bytes(literals.data)),
            *((addresses[buffer], data) for data, buffer in recording.constants.items()),
        ],
        inputs=[
            (source, view._replace(offset=addresses[buffer])) for source, buffer, view in recording.inputs
        ],
        numbers_at=numbers_at,
        numbers=numbers,
        symbolic=((formulas >= 0).nonzero()[0], formulas[formulas >= 0]),
        formulas=recording.formulas,
        outputs=recording.outputs,
        stages=recording.stages,
        optional=recording.optional - {segments[buffer.born].stage for buffer in recording.lasting},
    )


def _is_constant(rows: np.ndarray) -> np.ndarray:
    return (rows == rows[0]).all(0)


def _shared_slots(slots: Sequence[int], rows: np.ndarray) -> tuple[dict[int, tuple[int, int]], np.ndarray]:
    """Write each address that never changes into the routine, and return the columns left for the tables."""
    constant, in_table = _is_constant(rows), count(FIRST_SLOT)
    shared = {
        slot: (FIXED, int(address)) if same else (next(in_table), 0)
        for slot, address, same in zip(slots, rows[0], constant, strict=True)
    }
    return shared, rows[:, ~constant]


def _place_segments(recording: Recording, addresses: dict[Buffer, int], memory: Allocator) -> Groups:
    """Give an address to each buffer that outlasts its segment, and group the segments by routine."""
    born, dying = defaultdict[int, list[Buffer]](list), defaultdict[int, list[Buffer]](list)
    for buffer in recording.lasting:
        born[buffer.born].append(buffer)
        dying[buffer.last_use].append(buffer)
    places = defaultdict[int, dict[int, Place]](dict)
    groups: Groups = defaultdict(lambda: ([], array("q")))
    stretches = _StretchStates(recording)
    for position, segment in enumerate(recording.segments):
        (own := places[segment.form]).update(segment.changes)
        for buffer in born.pop(position, ()):
            addresses[buffer] = memory.take(buffer.size)
            own = {**own, buffer.slot: (buffer, 0)}
        local = tuple([(slot, place) for slot, place in own.items() if isinstance(place, int)])
        shared = {slot: addresses[at[0]] + at[1] for slot, at in own.items() if isinstance(at, tuple)}
        positions, rows = groups[segment.form, local, tuple(shared)]
        positions.append(position)
        rows.extend(shared.values())
        for buffer in reversed(dying.pop(position, ())):
            memory.give_back(addresses.pop(buffer), buffer.size)
        stretches.place(position + 1, addresses)
    return groups


class _StretchStates:
    """Fills in the `state` of each of a recording's stretches. Those whose states are alike share one."""

    def __init__(self, recording: Recording) -> None:
        self._stretches, self._changes = recording.outputs.stretches, recording.states
        self._tensors: dict[StatePath, tuple[Buffer, View]] = {}
        self._known: dict[tuple[Any, ...], dict[StatePath, View]] = {}
        self._done = 0

    def place(self, calls: int, addresses: dict[Buffer, int]) -> None:
        while self._done < len(self._stretches) and self._stretches[self._done].end == calls:
            tensors = {**self._tensors, **self._changes[self._done]}
            self._tensors = {path: tensor for path, tensor in tensors.items() if tensor}
            state = {
                path: View(FIXED, addresses[buffer] + view.offset, *view[2:])
                for path, (buffer, view) in self._tensors.items()
                if buffer in addresses
            }
            state = self._known.setdefault(tuple(state.items()), state)
            self._stretches[self._done] = self._stretches[self._done]._replace(state=state)
            self._done += 1
