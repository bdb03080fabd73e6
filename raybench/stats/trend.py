"""How an idea's gain changes along a ladder of sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raybench.stats.means import Estimate, NoisyMean, weighted_sum

Shape = Literal["grows", "holds", "fades", "reverses", "not known"]

HOLDS_WITHIN = 0.5
"""A gain holds if the fitted change from end to end, and each rung's distance from the mean gain, are all
shown to be less than this share of that mean."""


@dataclass(frozen=True)
class GainTrend:
    """The slope of the gain along a ladder, and what may be claimed from it."""

    slope: Estimate
    """This is in the metric's units, for each unit of the rungs' positions."""
    relative_slope: Estimate
    """The same for the gain as a share of the baseline's score. It is unknown if that score is near zero."""
    shape: Shape
    effect: Literal["gain", "harm"] | None = None
    """What grows, holds or fades. If it reverses, this is what the lower rungs show."""
    holds_as_share: bool = False
    """Whether it was shown to hold only as a share of the baseline's score."""

    @property
    def word(self) -> str:
        """The shape as it is reported. That of a harm says so, since `grows` alone reads as good news."""
        return f"harm {self.shape}" if self.effect == "harm" and self.shape != "not known" else self.shape


def trend_of(
    positions: Sequence[float], gains: Sequence[NoisyMean], baselines: Sequence[NoisyMean], alpha: float
) -> GainTrend:
    """Fit a line to the gains at these rising positions. `baselines` has the baseline's score at each.

    A gain can be flat in the metric's units or as a share of the baseline's score, and a larger model often
    has another score. So a slope is claimed only if both show it.
    """
    centred = np.array(positions) - np.mean(positions)
    weights = centred / (centred @ centred)
    scales = [gains]
    if {baseline.sign(alpha) for baseline in baselines} in ({1}, {-1}):
        sizes = [baseline * np.sign(baseline.value) for baseline in baselines]
        scales.append([gain.over(size) for gain, size in zip(gains, sizes, strict=True)])
    slopes = [weighted_sum(scale, weights) for scale in scales]
    estimates = slopes[0].estimate(alpha), slopes[1].estimate(alpha) if slopes[1:] else Estimate(*[None] * 3)
    directions = {slope.sign(alpha) for slope in slopes}
    direction = directions.pop() if len(directions) == 1 else 0

    shown = [sign for gain in gains if (sign := gain.sign(alpha / len(gains)))]
    if not shown:
        return GainTrend(*estimates, "not known")
    side = shown[0]
    effect: Literal["gain", "harm"] = "gain" if side > 0 else "harm"
    if -side in shown:
        turns_once = shown == sorted(shown, reverse=side > 0)
        return GainTrend(*estimates, "reverses" if turns_once and direction == -side else "not known", effect)
    if direction:
        return GainTrend(*estimates, "grows" if direction == side else "fades", effect)
    for scale, slope in zip(scales, slopes, strict=True):
        mean = weighted_sum(scale, [1 / len(scale)] * len(scale))
        room = mean * (side * HOLDS_WITHIN)
        changes = [slope * (positions[-1] - positions[0]), *(gain - mean for gain in scale)]
        # All of these tests must pass, so they need no correction for their number.
        if all((room - change).sign(alpha) == (room + change).sign(alpha) == 1 for change in changes):
            return GainTrend(*estimates, "holds", effect, holds_as_share=scale is not gains)
    return GainTrend(*estimates, "not known", effect)
