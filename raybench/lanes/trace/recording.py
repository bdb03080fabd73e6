"""A recording is the tracer's result and the compiler's input."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raybench.lanes.ir import Operation, Stage, View
from raybench.lanes.output_layout import OutputLayout
from raybench.lanes.run_inputs import InputKey
from raybench.lanes.run_state import StatePath
from raybench.lanes.trace.formulas import Formulas


@dataclass(eq=False, slots=True)
class Buffer:
    """A buffer is the memory behind a tensor and all of its views."""

    size: int
    owner: object
    born: int = -1
    """The segment that made it, or -1 if it is filled before the run starts."""
    last_use: int = -1
    slot: int = -1
    """Its slot in the segment that made it."""
    written: bool = False
    """Whether it was changed in place."""
    is_constant: bool = False


KEPT = Buffer(0, None)
"""The bytes that are read from a lane when its run ends."""

Place = tuple[Buffer, int] | int
"""What a slot stands for: an offset into an older buffer, or the size of one that the segment makes."""


class Segment(NamedTuple):
    """A segment is one part of a run: the set-up, a training step or an evaluation."""

    form: int
    """Which of the recording's `forms` its operations are."""
    changes: tuple[tuple[int, Place], ...]
    """The slots whose places differ from those in the last segment of this form."""
    numbers: int
    """How many of the recording's `numbers` are its own."""
    stage: Stage


@dataclass
class Recording:
    """A recording is one whole run, as a list of segments.

    Most segments repeat the operations of an earlier one, on nearly the same memory and with other numbers.
    Each distinct list of operations is a *form*, and is stored once, so a step adds only what has changed.
    """

    forms: dict[tuple[Operation, ...], int] = field(default_factory=dict)
    segments: list[Segment] = field(default_factory=list)
    lasting: list[Buffer] = field(default_factory=list)
    """The buffers that one segment makes and a later one uses."""
    numbers: MutableSequence[float] = field(default_factory=lambda: array("d"))
    number_formulas: MutableSequence[int] = field(default_factory=lambda: array("q"))
    """For each number its formula, or -1 if it is the same in every run."""
    inputs: list[tuple[InputKey, Buffer, View]] = field(default_factory=list)
    constants: dict[bytes, Buffer] = field(default_factory=dict)
    states: list[dict[StatePath, tuple[Buffer, View] | None]] = field(default_factory=list)
    """For each of the stretches in `outputs`, the live tensors of the state that came, moved or went."""
    kept_bytes: int = 0
    formulas: Formulas = field(default_factory=Formulas)
    outputs: OutputLayout = field(default_factory=OutputLayout)
    stages: frozenset[Stage] = frozenset()
    optional: frozenset[Stage] = frozenset()
    """The recorded stages that left no trace in Python, so that a replay may skip them."""
