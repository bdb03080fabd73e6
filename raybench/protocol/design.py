"""The design of a sweep: its protocol, seeds and claim, all fixed before any training."""

import math
from dataclasses import dataclass
from typing import Literal

from raybench.errors import InputError
from raybench.protocol.rules import RULES, PlannedLook, ProtocolName, Rules
from raybench.stats.power import seeds_ratio

ALPHA = 0.05
"""The error budget: the largest chance of a false claim that a sweep, or a lake's replications, may have."""
SIGNATURE_SEEDS = 8

# Confirmation seeds count up from 0. These starts keep the four kinds of seed apart.
FIRST_TUNING_SEED = 1_000_000
FIRST_REPLICATION_SEED = 2_000_000
FIRST_REPLICATION_TUNING_SEED = 1_000_000_000
REPLICATION_STRIDE = 10_000


@dataclass(frozen=True)
class Margin:
    """The largest change that does not matter: in the metric's units, or a share of the baseline's mean."""

    size: float
    relative: bool

    @classmethod
    def parse(cls, text: str) -> "Margin":
        """Read a margin such as `1%` or `0.02`."""
        relative = text.strip().endswith("%")
        try:
            size = float(text.strip().removesuffix("%"))
        except ValueError:
            size = math.nan
        if not 0 < size < math.inf:
            raise InputError(
                f"--margin is {text!r}.",
                "Give a share of the baseline's mean, as in 1%, or a positive number in the metric's units.",
            )
        return cls(size / 100 if relative else size, relative)

    def absolute(self, baseline_mean: float) -> float:
        """Return the margin in the metric's units."""
        return self.size * abs(baseline_mean) if self.relative else self.size

    def __str__(self) -> str:
        return f"{100 * self.size:g}%" if self.relative else f"{self.size:g}"


@dataclass(frozen=True)
class Design:
    """The options of a sweep that decide how its arms are tuned and tested."""

    protocol: ProtocolName = "default"
    seeds: int | None = None
    """If set, there is one look at this many seeds instead of the protocol's looks."""
    tune_seeds: int = 4
    budget: int | None = None
    wins_only: bool = False
    margin: Margin | None = None
    claim: Literal["better", "no-worse"] = "better"
    replicate: bool = False

    @property
    def rules(self) -> Rules:
        return RULES[self.protocol]

    @property
    def cross_checks(self) -> bool:
        """Whether a claim is tested against other configs. Arms that are not tuned have no others."""
        return self.rules.cross_checks and self.tune_seeds > 0

    def looks(self, fixed_test_set: bool = False, replication: int | None = None) -> tuple[PlannedLook, ...]:
        """Return the planned looks of a comparison. A replication's are larger, since its level is lower.

        >>> [look.seeds for look in Design().looks(replication=10)]
        [17, 34, 68, 136]
        """
        if self.seeds:
            return (PlannedLook(self.seeds, 1.0),)
        looks = self.rules.fixed_set_looks if fixed_test_set else self.rules.looks
        level = looks[-1].weight * ALPHA
        growth = seeds_ratio(level / self.rules.alpha_shares(1, replication), level)
        first = math.ceil(looks[0].seeds * growth)
        return tuple(look._replace(seeds=look.seeds * first // looks[0].seeds) for look in looks)

    def tuning_seeds(self, replication: int | None = None) -> range:
        """Return the seeds on which every config is scored: the shared ones, or the j-th replication's."""
        first = 0 if self.rules.tunes_on_test else FIRST_TUNING_SEED
        if replication is not None:
            first = FIRST_REPLICATION_TUNING_SEED + (replication - 1) * REPLICATION_STRIDE
        return range(first, first + self.tune_seeds)


def confirmation_seeds(count: int, replication: int | None = None) -> range:
    """Return the first `count` confirmation seeds: the shared ones, or those of the j-th replication."""
    first = 0 if replication is None else FIRST_REPLICATION_SEED + (replication - 1) * REPLICATION_STRIDE
    return range(first, first + count)
