"""The design of a sweep: its protocol, seeds and claim, all fixed before any training."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from raybench.errors import InputError
from raybench.plugins.space import Config
from raybench.protocol.rules import RULES, PlannedLook, ProtocolName, Rules
from raybench.stats.power import seeds_ratio

ALPHA = 0.05
"""The error budget: the largest chance of a false claim that a sweep, or a lake's replications, may have."""
SIGNATURE_SEEDS = 8
FEWEST_SIGNATURE_SEEDS = 6
"""Fewer runs than this can confirm few predictions, so the lean protocol does not spend replays on them."""

# Confirmation seeds count up from 0. These starts keep the other kinds of seed apart.
FIRST_TUNING_SEED = 1_000_000
FIRST_REPLICATION_SEED = 2_000_000
FIRST_REPLICATION_TUNING_SEED = 1_000_000_000
REPLICATION_STRIDE = 10_000
TIMED_SEEDS = range(500_000_000, 900_000_000, REPLICATION_STRIDE)
"""The seeds of a comparison whose arms train in turn start at one of these."""

IDEAS_FOR_A_BANK = 4
"""A bank has the planned size up to this many ideas, and then grows with the square root of their number."""


class Bank(NamedTuple):
    """The baseline's confirmation runs that a comparison is tested against."""

    ideas: int = 1
    """How many ideas are judged against them. All of those share their luck."""
    first_seed: int = 0


SHARED_BANK = Bank()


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
    timed: bool = False
    """Whether each comparison has baseline runs of its own, which train in turn with the idea's."""
    tune_at: Config = field(default_factory=dict, hash=False)
    """The knobs that take another value while tuning, to make its runs shorter."""

    @property
    def rules(self) -> Rules:
        return RULES[self.protocol]

    @property
    def cross_checks(self) -> bool:
        """Whether a claim is tested against other configs. Arms that are not tuned have no others."""
        return (self.rules.cross_checks or self.replicate) and self.tune_seeds > 0

    @property
    def races_seeds(self) -> bool:
        """Whether only the leading configs get more than one tuning seed."""
        return not (self.rules.paired or self.replicate)

    @property
    def opening_seeds(self) -> int:
        """The number of tuning seeds that every config gets."""
        return min(1, self.tune_seeds) if self.races_seeds else self.tune_seeds

    @property
    def shares_bank(self) -> bool:
        """Whether ideas are tested against a bank of the baseline's runs that grows with their number."""
        return not (self.rules.paired or self.replicate or self.timed or self.seeds)

    def looks(
        self, fixed_test_set: bool = False, replication: int | None = None, bank: Bank = SHARED_BANK
    ) -> tuple[PlannedLook, ...]:
        """Return the planned looks of a comparison. A replication's are larger, since its level is lower.

        >>> [look.seeds for look in Design().looks(replication=10)]
        [17, 34, 68, 136]
        """
        if self.seeds:
            return (PlannedLook(self.seeds, 1.0),)
        looks = self.rules.fixed_set_looks if fixed_test_set else self.rules.looks
        looks = self.rules.timed_looks or looks if self.timed else looks
        level = looks[-1].weight * ALPHA
        growth = seeds_ratio(level / self.rules.alpha_shares(1, replication), level)
        if not self.rules.paired:
            sharing = 1.0 if replication else max(1.0, math.sqrt(bank.ideas / IDEAS_FOR_A_BANK))
            return tuple(
                look._replace(
                    seeds=math.ceil(look.seeds * growth),
                    baseline_seeds=look.baseline_seeds and math.ceil(look.baseline_seeds * growth * sharing),
                )
                for look in looks
            )
        first = math.ceil(looks[0].seeds * growth)
        return tuple(look._replace(seeds=look.seeds * first // looks[0].seeds) for look in looks)

    def tuning_seeds(self, replication: int | None = None) -> range:
        """Return the seeds on which every config is scored: the shared ones, or the j-th replication's."""
        first = 0 if self.rules.tunes_on_test else FIRST_TUNING_SEED
        if replication is not None:
            first = FIRST_REPLICATION_TUNING_SEED + (replication - 1) * REPLICATION_STRIDE
        return range(first, first + self.tune_seeds)


def confirmation_seeds(count: int, replication: int | None = None, bank: Bank = SHARED_BANK) -> range:
    """Return the first `count` confirmation seeds: those of the bank, or those of the j-th replication."""
    first = bank.first_seed
    if replication is not None:
        first = FIRST_REPLICATION_SEED + (replication - 1) * REPLICATION_STRIDE
    return range(first, first + count)
