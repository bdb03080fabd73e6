"""The rules of a sweep, fixed before any training."""

import math
from dataclasses import dataclass
from typing import Literal

from raybench.errors import InputError

ALPHA = 0.05
SEQUENTIAL_LOOKS = ((8, 0.2), (16, 0.2), (32, 0.3), (64, 0.3))
"""Seeds and weight of each look."""
SIGNATURE_SEEDS = 8

# Confirmation counts up from 0. These starts keep the three kinds of seed apart.
FIRST_TUNING_SEED = 1_000_000
FIRST_REPLICATION_SEED = 2_000_000
REPLICATION_STRIDE = 10_000


@dataclass(frozen=True)
class Margin:
    """The largest change that does not matter: in the metric's units, or a share of the baseline's mean."""

    size: float
    relative: bool

    @classmethod
    def parse(cls, text: str) -> "Margin":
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
        return self.size * abs(baseline_mean) if self.relative else self.size

    def __str__(self) -> str:
        return f"{100 * self.size:g}%" if self.relative else f"{self.size:g}"


@dataclass(frozen=True)
class Design:
    protocol: Literal["default", "v1"] = "default"
    seeds: int | None = None
    """One look at this many seeds, instead of the sequential looks."""
    tune_seeds: int = 4
    budget: int | None = None
    wins_only: bool = False
    margin: Margin | None = None
    claim: Literal["better", "no-worse"] = "better"
    replicate: bool = False

    @property
    def looks(self) -> tuple[tuple[int, float], ...]:
        if self.seeds is None and self.protocol == "default":
            return SEQUENTIAL_LOOKS
        return ((self.seeds or 8, 1.0),)

    @property
    def tuning_seeds(self) -> range:
        first = 0 if self.protocol == "v1" else FIRST_TUNING_SEED
        return range(first, first + self.tune_seeds)


def confirmation_seeds(count: int, replication: int | None = None) -> range:
    """The first `count` confirmation seeds: the shared ones, or those of the lake's j-th replication."""
    first = 0 if replication is None else FIRST_REPLICATION_SEED + (replication - 1) * REPLICATION_STRIDE
    return range(first, first + count)
