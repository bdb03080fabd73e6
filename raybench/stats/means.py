"""A mean over seeds that keeps each source of its error, so that a sum of means gets the right interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from raybench.stats.blocks import standard_error

ScoreList = Sequence[float | None]


class Estimate(NamedTuple):
    """A value with its interval. None stands for a value that is not known, and for an open end."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True, eq=False)
class NoisyMean:
    """The mean of one value for each seed.

    Means that are added must list their seeds in the same order. They are added seed by seed, so the interval
    of a sum allows for whatever luck its terms share.

    >>> first, second = NoisyMean(np.array([1.0, 5.0, 9.0])), NoisyMean(np.array([2.0, 6.0, 10.0]))
    >>> (second - first).interval(0.05)
    (1.0, 1.0)
    """

    per_seed: np.ndarray
    per_block: np.ndarray = field(default_factory=lambda: np.zeros(1))
    """The same mean in each block of a fixed test set, or a single number if the test data are not fixed."""
    tuning: np.ndarray = field(default_factory=lambda: np.zeros(1))
    """The standard deviations of independent errors that come from choosing configs on few seeds."""

    def __add__(self, other: "NoisyMean") -> "NoisyMean":
        return NoisyMean(
            self.per_seed + other.per_seed, self.per_block + other.per_block, self.tuning + other.tuning
        )

    def __mul__(self, factor: float) -> "NoisyMean":
        return NoisyMean(self.per_seed * factor, self.per_block * factor, self.tuning * factor)

    def __sub__(self, other: "NoisyMean") -> "NoisyMean":
        return self + other * -1.0

    @property
    def value(self) -> float:
        return float(self.per_seed.mean())

    @property
    def sd(self) -> float:
        """The standard deviation over the seeds."""
        return float(self.per_seed.std(ddof=1))

    @property
    def set_error(self) -> float:
        """The standard error that a fixed test set adds, or zero if there is none or it is not known."""
        blocks = self.per_block[np.isfinite(self.per_block)]
        return standard_error(blocks) if blocks.size > 1 else 0.0

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return Student's two-sided interval at level `alpha`."""
        from scipy.special import stdtrit

        count = self.per_seed.size
        variance = self.sd**2 / count + self.set_error**2 + float(self.tuning @ self.tuning)
        if (blocks := int(np.isfinite(self.per_block).sum())) > 1:
            count = min(count, blocks)
        elif self.per_block.size > 1:
            return -math.inf, math.inf
        reach = -float(stdtrit(count - 1, alpha / 2)) * math.sqrt(variance)
        return self.value - reach, self.value + reach

    def sign(self, alpha: float) -> int:
        """Return 1 or -1 if the interval lies wholly on that side of zero, and otherwise 0."""
        low, high = self.interval(alpha)
        return (low > 0) - (high < 0)

    def estimate(self, alpha: float) -> Estimate:
        return Estimate(self.value, *(end if math.isfinite(end) else None for end in self.interval(alpha)))

    def over(self, divisor: "NoisyMean") -> "NoisyMean":
        """Return the ratio of two means, with the errors that the delta method gives it."""
        ratio = self.value / divisor.value
        residual = (self - divisor * ratio) * (1 / divisor.value)
        return replace(residual, per_seed=residual.per_seed + ratio)


def weighted_sum(means: Sequence[NoisyMean], weights: Sequence[float] | np.ndarray) -> NoisyMean:
    first, *rest = (mean * float(weight) for mean, weight in zip(means, weights, strict=True))
    return sum(rest, first)


def tuning_error(chosen: ScoreList, rivals: Sequence[ScoreList], sd: float, set_error: float = 0.0) -> float:
    """Return the root mean square of what an arm may have lost by choosing its config on a few seeds.

    The lists hold scores on the tuning seeds, and `sd` is that of a difference between two runs on one seed.
    `set_error` is what a fixed set of examples adds to the error of a lead, on any number of seeds. The true
    lead over each rival is taken to be normal around the lead that was seen, and the nearest rival
    counts. A clear winner has no error, and a dead heat on m seeds has `sd / sqrt(2m)`.
    """
    from scipy.special import ndtr

    worst = 0.0
    for rival in rivals:
        shared = np.array(list(zip(chosen, rival, strict=False)), dtype=float).reshape(-1, 2)
        leads = shared[:, 0] - shared[:, 1]
        # A knob that changed no score offers no choice, and a config that diverged is no rival.
        if (sd or set_error) and leads.any() and np.isfinite(leads).all():
            # One wild run can have decided the choice, and then the leads vary by more than `sd`.
            error = max(sd, float(leads.std(ddof=leads.size > 1))) / math.sqrt(leads.size)
            error = math.hypot(error, set_error)
            z = min(abs(float(leads.mean())) / error, 10.0)
            density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
            worst = max(worst, error**2 * ((1 + z * z) * float(ndtr(-z)) - z * density))
    return math.sqrt(worst)
