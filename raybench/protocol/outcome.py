"""What the protocol decided about one comparison, and which runs it rests on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from raybench.plugins.space import Config

Role = Literal["baseline", "idea"]
ROLES: tuple[Role, Role] = ("baseline", "idea")
Verdict = Literal["helps", "harms", "no effect", "no worse", "inconclusive"]
WINS = ("helps", "no worse")
Stop = Literal["rejected", "no effect", "futile", "unfavourable", "last look"]


@dataclass(frozen=True)
class Tuning:
    """One arm's search, on `Design.tuning_seeds`."""

    configs: tuple[Config, ...]
    best: Config
    edges: tuple[str, ...] = ()
    """Knobs whose best value is still at an edge of the grid."""
    sampled_from: int | None = None
    """The size of the full grid, if the budget allowed only a sample of it."""
    errors: Mapping[int, str] = field(default_factory=dict)
    """The error of each config that could not be trained, by its position in `configs`."""


@dataclass(frozen=True)
class CrossCheck:
    """The losing arm again, at the winner's weight decay and step size, on the look's seeds."""

    loser: Role
    config: Config
    p_value: float
    """Of that pairing alone; 1 if its sign differs, or if most of the difference is gone."""


@dataclass(frozen=True)
class Look:
    seeds: range
    weight: float
    p_direct: float
    """Of the claim being tested, on the two frozen configs, with the rule for a fixed test set."""
    cross_check: CrossCheck | None = None

    @property
    def p(self) -> float:
        return max(self.p_direct, self.cross_check.p_value) if self.cross_check else self.p_direct


@dataclass(frozen=True)
class Outcome:
    baseline: Tuning
    idea: Tuning
    looks: tuple[Look, ...]
    shown: Look
    """The look that gave `p_sequential` if the comparison was rejected, and otherwise the last."""
    p_sequential: float
    p_adjusted: float
    alpha_adjusted: float
    """The two-sided level of the interval that agrees with the verdict."""
    verdict: Verdict
    stop: Stop
    step_size_only: bool
    """Whether the cross-check overturned what would have been a claim."""
    comparisons: int
    """m: how many comparisons share the sweep's error budget."""
    replication: int | None = None
    """j, for the lake's j-th replication."""

    @property
    def replicated(self) -> bool:
        return self.replication is not None and self.verdict in WINS
