"""A recording is the tracer's result and the compiler's input."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    kept_at: int | None = None
    """Where it lies among the results that are read when the run ends."""
    written: bool = False
    """Whether it was changed in place."""


class Segment(NamedTuple):
    """A segment is one part of a run: the set-up, a training step or an evaluation."""

    form: int
    """Which of the recording's `forms` its operations are."""
    slots: list[tuple[Buffer, int]]
    numbers: list[Any]
    stage: Stage


@dataclass
class Recording:
    """A recording is one whole run, as a list of segments.

    Most segments repeat the operations of an earlier one on other memory and with other numbers. Each
    distinct list of operations is a *form*, and is stored once.
    """

    forms: dict[tuple[Operation, ...], int] = field(default_factory=dict)
    segments: list[Segment] = field(default_factory=list)
    inputs: list[tuple[InputKey, Buffer, View]] = field(default_factory=list)
    constants: dict[bytes, Buffer] = field(default_factory=dict)
    states: list[dict[StatePath, tuple[Buffer, View]]] = field(default_factory=list)
    """The live tensors of the run's state, at the end of each of the stretches in `outputs`."""
    kept_bytes: int = 0
    formulas: Formulas = field(default_factory=Formulas)
    outputs: OutputLayout = field(default_factory=OutputLayout)
    stages: frozenset[Stage] = frozenset()
    optional: frozenset[Stage] = frozenset()
    """The recorded stages that left no trace in Python, so that a replay may skip them."""
