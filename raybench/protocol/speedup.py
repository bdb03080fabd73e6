"""Finds how long the tuned baseline must train to match an idea.

The baseline trains at other lengths, each a complete run with a rate tuned for it. Both arms run on seeds of
their own, because the verdict's seeds flatter an idea that won on them.
"""

import math
from dataclasses import dataclass, field

from raybench.protocol.design import ALPHA, Design
from raybench.protocol.grids import rounded
from raybench.protocol.nearby import MOST_MOVES, climb
from raybench.protocol.needs import Asking, Need
from raybench.protocol.outcome import Outcome
from raybench.protocol.plan import Length, Plan, Space
from raybench.protocol.samples import ArmSample, both_arms, lead_of
from raybench.stats.means import Estimate, NoisyMean
from raybench.stats.speedup import crossing, interpolation_spread, matching_length

FIRST_SPEEDUP_SEED = 900_000
LONGER = (2**0.5, 2.0, 4.0, 8.0)
SHORTER = (2**-0.5, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
TURNS_BEYOND = 3
"""A worse score at a length below this may come from the spacing of the rates, and ends no search."""
MOST_BISECTIONS = 2
INTERPOLATION_SHARE = 1 / 3
"""Another length is trained between two if their distance accounts for this share of the interval."""


@dataclass
class SpeedupSearch:
    """The search for one comparison's speed-up. What it has measured stays valid if it is cut short."""

    plan: Plan
    design: Design
    length: Length
    outcome: Outcome
    asking_for: int = 0
    """The comparison's position in its sweep."""
    idea: ArmSample | None = None
    baselines: dict[float, ArmSample] = field(default_factory=dict)
    """The baseline's runs, by their length as a multiple of the usual one."""
    leads: dict[float, NoisyMean] = field(default_factory=dict)
    cut_short: str | None = None
    """Why the search could not train all that it wanted to."""
    _asked: set[float] = field(default_factory=lambda: {1.0})

    @property
    def seeds(self) -> range:
        return speedup_seeds(self.design)

    @property
    def usual(self) -> float:
        """The baseline's length in the comparison itself, in the knob's units."""
        return self.outcome.baseline.best.get(self.length.knob) or self.length.value or 0

    def estimate(self) -> Estimate:
        """Return the multiple of its usual length at which the baseline matches the idea."""
        return matching_length(self.leads, ALPHA) if self.leads else Estimate(None, None, None)

    def value_at(self, ratio: float) -> float:
        """Return the knob's value for a multiple of the usual length. A whole number stays whole."""
        value = self.usual * ratio
        return max(1, round(value)) if isinstance(self.usual, int) else rounded(value, 6)

    def steps(self) -> Asking[None]:
        baseline, self.idea = yield from both_arms(self.outcome, self.seeds)
        if not self.idea.finite:
            self.cut_short = self.idea.scores.error or "the idea diverged on every seed"
            return
        if not self._add(1.0, baseline):
            return
        for ratio in LONGER:
            if self.leads[max(self.leads)].sign(ALPHA) < 0 or self._gets_worse():
                break
            if not (yield from self._train(ratio)):
                break
        for ratio in SHORTER:
            if self.leads[min(self.leads)].sign(ALPHA) > 0 or not (yield from self._train(ratio)):
                break
        for _ in range(MOST_BISECTIONS):
            around, (_, low, high) = crossing(self.leads), self.estimate()
            if not (around and low and high) or around[0] == around[1] or low == high:
                break
            if interpolation_spread(*around) < INTERPOLATION_SHARE * math.log(high / low):
                break
            yield from self._train(math.sqrt(around[0] * around[1]))

    def _gets_worse(self) -> bool:
        """Return whether the baseline is shown to be worse at its longest length than at a shorter one."""
        longest = self.leads[max(self.leads)]
        if max(self.leads) < TURNS_BEYOND:
            return False
        # The difference of two leads would cancel their tuning errors, which are separate.
        return any(
            NoisyMean((longest - lead).per_seed, (longest - lead).per_block, longest.tuning).sign(ALPHA) > 0
            for lead in self.leads.values()
        )

    def _train(self, ratio: float) -> Asking[bool]:
        """Tune and test the baseline at about this multiple of its length, and return whether that worked."""
        value = self.value_at(ratio)
        ratio = value / self.usual
        if ratio in self._asked:
            return True
        self._asked.add(ratio)
        nearest = self.baselines[min(self.baselines, key=lambda known: abs(math.log(known / ratio)))]
        tuning = yield from climb(
            "baseline",
            retuned_space(self.plan, self.length),
            {**nearest.tuning.best, self.length.knob: value},
            self.outcome.tuning_seeds[: self.design.rules.retuning_seeds],
            self.plan.lower_is_better,
        )
        [scores] = yield [Need("baseline", "confirm", tuning.best, self.seeds)]
        return self._add(ratio, ArmSample(tuning, scores))

    def _add(self, ratio: float, baseline: ArmSample) -> bool:
        assert self.idea
        if not baseline.finite:
            reason = baseline.scores.error or "it diverged on every seed"
            self.cut_short = f"the baseline failed at {self.length.knob} {self.value_at(ratio):g}: {reason}"
            return False
        if any(known.scores.metrics == baseline.scores.metrics for known in self.baselines.values()):
            self.cut_short = (
                f"{self.length.knob} {self.value_at(ratio):g} changed none of the baseline's scores"
            )
            return False
        self.baselines[ratio] = baseline
        self.leads[ratio], _ = lead_of(self.idea, baseline, self.plan)
        return True


def speedup_seeds(design: Design) -> range:
    return range(FIRST_SPEEDUP_SEED, FIRST_SPEEDUP_SEED + (design.seeds or design.rules.measuring_seeds))


def retuned_space(plan: Plan, length: Length) -> Space:
    """Return the knobs that are tuned anew at each length: `lr`, or all of them if none has that name."""
    space = {knob: axis for knob, axis in plan.baseline.items() if knob != length.knob}
    return {"lr": space["lr"]} if "lr" in space else space


def speedup_runs(plan: Plan, design: Design, length: Length, *, by_length: bool = False) -> int:
    """Return the most runs of a search. All but the idea's may be shared with other ideas.

    With `by_length`, a run counts as many times as it is longer than the usual one.
    """
    seeds = len(speedup_seeds(design))
    knobs = sum(len(axis.values) != 1 for axis in retuned_space(plan, length).values())
    configs = 1 + 2 * knobs * MOST_MOVES if knobs else 0
    tuning = configs * len(design.tuning_seeds()[: design.rules.retuning_seeds])
    lengths = [*LONGER, *SHORTER, *[max(LONGER)] * MOST_BISECTIONS]
    return 2 * seeds + math.ceil(sum(lengths) if by_length else len(lengths)) * (seeds + tuning)
