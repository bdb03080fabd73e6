"""What the recorder writes down: a run as a list of stretches, most of which repeat an earlier one."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch

from raybench.lanes.given import Source
from raybench.lanes.views import Operation, View


class Stage(Enum):
    ALWAYS = "always"
    CURVE = "curve"
    TEST = "test"
    WEIGHTS = "weights"


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory behind a tensor and all its views."""

    size: int
    owner: object
    born: int = -1
    """The stretch that made it, or -1 if it is filled before the run starts."""
    last_use: int = -1
    kept_at: int | None = None
    """Where it lies among the results that are read when the run ends."""


class Kept(NamedTuple):
    """A tensor that is read when the run ends."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Stretch(NamedTuple):
    """One step, one evaluation, or the setting up."""

    form: int
    """Which of the recording's `forms` its operations are."""
    slots: list[tuple[Buffer, int]]
    numbers: list[Any]
    stage: Stage


@dataclass
class Recording:
    forms: dict[tuple[Operation, ...], int] = field(default_factory=dict)
    stretches: list[Stretch] = field(default_factory=list)
    inputs: list[tuple[Source, Buffer, View]] = field(default_factory=list)
    constants: dict[bytes, Buffer] = field(default_factory=dict)
    kept_bytes: int = 0
