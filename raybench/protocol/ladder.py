"""Measures one idea's gain at each rung of a ladder, on the same number of seeds at all of them.

A verdict stops when its result looks clear, which inflates its gain by more at some rungs than at others. So
the trend has looks of its own, whose sizes are fixed. They reuse the verdicts' runs.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from raybench.protocol.design import ALPHA, Design, confirmation_seeds
from raybench.protocol.nearby import narrowed
from raybench.protocol.needs import Asking
from raybench.protocol.outcome import Outcome, Tuning
from raybench.protocol.plan import Plan, Rung
from raybench.protocol.samples import both_arms, lead_of
from raybench.stats.means import NoisyMean
from raybench.stats.trend import GainTrend, trend_of


class Judged(NamedTuple):
    """A rung whose comparison has a verdict. `comparison` is its position in the sweep."""

    comparison: int
    rung: Rung
    plan: Plan
    outcome: Outcome


def starting_from(plan: Plan, baseline: Tuning, idea: Tuning) -> Plan:
    """Return a rung's plan with its grids cut down to the values near the best of the rung below."""
    return replace(plan, baseline=narrowed(plan.baseline, baseline.best), idea=narrowed(plan.idea, idea.best))


def trend_looks(design: Design) -> tuple[int, ...]:
    """Return the seeds of each look. The looks share the error budget equally."""
    first = design.rules.measuring_seeds
    return (design.seeds,) if design.seeds else (first, 2 * first)


@dataclass
class LadderSearch:
    """The looks at one ladder. The last look that was completed stays valid if it is cut short."""

    rungs: list[Judged]
    design: Design
    gains: dict[int, NoisyMean] = field(default_factory=dict)
    """The gain at each rung that could be measured, by the position of its comparison."""
    baselines: dict[int, NoisyMean] = field(default_factory=dict)
    trend: GainTrend | None = None
    asking_for: int = 0
    """The comparison to which the needs that were yielded last belong."""
    cut_short: str | None = None
    """Why the search could not train all that it wanted to."""

    @property
    def alpha(self) -> float:
        """The level of each look's intervals, at which those of all looks hold together 95% of the time."""
        return ALPHA / len(trend_looks(self.design))

    @property
    def by_doublings(self) -> bool:
        """Whether the slope is for each doubling of the knob, and not for each unit of it."""
        return all(judged.rung.value > 0 for judged in self.rungs)

    def steps(self) -> Asking[None]:
        for count in trend_looks(self.design) if len(self.rungs) > 1 else ():
            measured: list[tuple[Judged, NoisyMean, NoisyMean]] = []
            for judged in self.rungs:
                self.asking_for = judged.comparison
                seeds = confirmation_seeds(count, judged.outcome.replication)
                baseline, idea = yield from both_arms(judged.outcome, seeds)
                if baseline.finite and idea.finite:
                    measured.append((judged, *lead_of(idea, baseline, judged.plan)))
                else:
                    reason = baseline.scores.error or idea.scores.error or "it diverged on every seed"
                    self.cut_short = f"an arm failed at {judged.rung.knob} {judged.rung.value:g}: {reason}"
            if len(measured) < max(2, len(self.gains)):
                return
            self._fit(measured)
            if self.trend and self.trend.shape != "not known":
                return

    def _fit(self, measured: list[tuple[Judged, NoisyMean, NoisyMean]]) -> None:
        # Each rung is tuned by itself, so its tuning error is a separate term.
        self.gains = {
            judged.comparison: replace(gain, tuning=gain.tuning * own)
            for (judged, gain, _), own in zip(measured, np.eye(len(measured)), strict=True)
        }
        self.baselines = {judged.comparison: baseline for judged, _, baseline in measured}
        values = [judged.rung.value for judged, _, _ in measured]
        positions = [math.log2(value) for value in values] if self.by_doublings else values
        gains, baselines = [*self.gains.values()], [*self.baselines.values()]
        self.trend = trend_of(positions, gains, baselines, self.alpha)
        # A change that a cross-check put down to tuning may be none. The shape must hold in that case too.
        credited = [
            replace(gain, per_seed=gain.per_seed - gain.value)
            if judged.outcome.step_size_only or judged.outcome.tuning_luck
            else gain
            for (judged, _, _), gain in zip(measured, gains, strict=True)
        ]
        if trend_of(positions, credited, baselines, self.alpha).shape != self.trend.shape:
            self.trend = replace(self.trend, shape="not known", holds_as_share=False)
