"""What the protocol decided about one comparison, and which runs it rests on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from raybench.plugins.space import Config

if TYPE_CHECKING:
    from raybench.protocol.ablation import Ablation
    from raybench.protocol.ladder import LadderSearch
    from raybench.protocol.speedup import SpeedupSearch

Role = Literal["baseline", "idea"]
ROLES: tuple[Role, Role] = ("baseline", "idea")
ArmKey = Role | int
"""A role, or the position of a part of the idea, which stands for the idea without that part."""
Verdict = Literal["helps", "harms", "no effect", "no worse", "inconclusive"]
WINS = ("helps", "no worse")
Stop = Literal["rejected", "no effect", "futile", "unfavourable", "last look", "budget"]
CrossCheckKind = Literal["step size", "weights", "best shot"]


@dataclass(frozen=True)
class Tuning:
    """The configs that one arm tried on the tuning seeds, and the one that it chose."""

    configs: tuple[Config, ...]
    best: Config
    edges: tuple[str, ...] = ()
    """The knobs whose best value is still at an edge of the grid."""
    sampled_from: int | None = None
    """The size of the full grid, if the budget allowed only a sample of it."""
    errors: Mapping[int, str] = field(default_factory=dict)
    """The error of each config that could not be trained, by its position in `configs`."""
    scores: tuple[tuple[float | None, ...], ...] = ()
    """Each config's score on each tuning seed that it was given."""
    seeds: tuple[int, ...] = ()
    """The number of tuning seeds on which each config was scored."""


@dataclass(frozen=True)
class CrossCheck:
    """A second test of a look, with the losing arm at another config."""

    loser: Role
    config: Config
    p_value: float
    """The p-value of that pairing alone, or 1 if its sign differs or most of the difference is gone."""
    kind: CrossCheckKind
    """Whether the config matches the winner's step size or weights, or comes from the loser's race."""


@dataclass(frozen=True)
class Look:
    """One test of a comparison, on its first so many confirmation seeds."""

    seeds: range
    weight: float
    p_direct: float
    """The p-value of the claim on the two frozen configs, allowing for a fixed test set."""
    cross_check: CrossCheck | None = None
    baseline_seeds: range | None = None
    """The baseline's seeds, where they are not just the idea's."""
    cut_short: bool = False
    """Whether the budget ran out before its cross-check was complete, so that it can make no claim."""

    def seeds_of(self, role: Role) -> range:
        return self.baseline_seeds or self.seeds if role == "baseline" else self.seeds

    @property
    def p(self) -> float:
        """The p-value that counts, which is the larger of the direct one and the cross-check's."""
        if self.cut_short:
            return 1.0
        return max(self.p_direct, self.cross_check.p_value) if self.cross_check else self.p_direct

    @property
    def p_weighted(self) -> float:
        """The p-value over the weight. A look with no weight can end a comparison, but makes no claim."""
        return self.p / self.weight if self.weight else math.inf


@dataclass(frozen=True)
class Outcome:
    """The verdict on one comparison, with the tuning and the looks that led to it."""

    baseline: Tuning
    idea: Tuning
    tuning_seeds: range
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
    """Whether matching the winner's step size or weights overturned what would have been a claim."""
    tuning_luck: bool
    """Whether the losing arm's best shot overturned what would have been a claim."""
    comparisons: int
    """The number of comparisons that share the sweep's error budget."""
    replication: int | None = None
    """The number j, if this is the lake's j-th replication."""
    fixed_test_set: bool = False
    bank_ideas: int | None = None
    """The number of ideas for which the baseline's bank of runs was sized, if the comparison used one."""
    ladder: "LadderSearch | None" = None
    speedup: "SpeedupSearch | None" = None
    ablation: "Ablation | None" = None

    @property
    def replicated(self) -> bool:
        return is_replicated(self.verdict, self.replication, self.fixed_test_set)


def is_replicated(verdict: str, replication: int | None, fixed_test_set: bool) -> bool:
    """Return whether a verdict is a win that the lake's error budget covers.

    No win on a fixed test set is. New seeds would meet the same test examples, whose luck is what made the
    idea a winner in the first place.
    """
    return bool(replication) and verdict in WINS and not fixed_test_set
