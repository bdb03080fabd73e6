"""How the protocol asks for runs. Its steps are generators that yield needs and are sent their scores."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

from raybench.plugins.space import Config
from raybench.protocol.comparison import Phase
from raybench.protocol.outcome import ArmKey


class Need(NamedTuple):
    """The runs of one arm at one config, on a range of seeds."""

    role: ArmKey
    phase: Phase
    config: Config
    seeds: range


class Scores(NamedTuple):
    """The answer to a need, with one entry for each seed. None stands for a run that diverged."""

    metrics: Sequence[float | None]
    update_norms: Sequence[float | None] = ()
    test_blocks: Sequence[Sequence[float | None] | None] = ()
    weight_norms: Sequence[float | None] = ()
    error: str | None = None
    """If a run of the tuning or of a follow-up failed, this says how, and every metric is None."""


class OutOfBudget(Exception):
    """Thrown into a step in place of an answer, when the sweep cannot afford the runs that it asked for."""


T = TypeVar("T")
Asking = Generator[list[Need], list[Scores], T]
