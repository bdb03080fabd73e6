"""Made-up scores of stacks whose parts have a known worth, and their ablation by raybench's own protocol.

A score is lower when better, and the difference of two arms' scores on a seed has an sd of 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from benchmarks.simulation import Idea, Noise, World, gaussian, pairings
from raybench.analysis.ablation import ablation_report
from raybench.analysis.document.ablation import AblationReport
from raybench.inputs.ablation import with_parts
from raybench.inputs.comparisons import PlannedComparison
from raybench.inputs.options import Options
from raybench.plugins.description import Arm
from raybench.plugins.space import Config, Grid, canonical
from raybench.protocol.follow_ups import FollowedCampaign
from raybench.protocol.needs import Scores
from raybench.protocol.outcome import Outcome
from raybench.protocol.plan import Grids, make_plan

RATES = Grid([0.001, 0.003, 0.01, 0.03, 0.1])
STRENGTHS = Grid([0.3, 1.0, 3.0])


@dataclass
class StackWorld(World):
    """Each part has a gain, a factor on the rate, and a knob of its own that is best at 1."""

    parts: Sequence[Idea] = ()
    overlap: float = 0.0
    """The gain that is lost when the first two parts are both there."""
    best_rate: float = 0.01
    seed_luck: float = 1.0
    """The sd of the luck that a seed gives to all arms."""
    noise: Noise = field(default=gaussian)

    def truth(self, arm: str, config: Config) -> float:
        """Return an arm's mean score over all seeds."""
        own = [part for part in self.parts if part.name in arm.split("+")]
        score = 10 + 2 * math.log(self._rate(arm, config) / self.best_rate) ** 2
        score += sum(0.3 * math.log(config[part.name]) ** 2 - part.gain for part in own)
        return score + self.overlap * (own[:2] == [*self.parts[:2]])

    def scores(self, idea: Idea | None, split: str, config: Config, seeds: range) -> Scores:
        arm, size = idea.name if idea else "baseline", len(seeds)
        luck = self.seed_luck * self._draw(gaussian, "seed", split, seeds.start)[:size]
        noise = self._draw(self.noise, arm, split, canonical(config), seeds.start)[:size]
        values = self.truth(arm, config) + luck + math.sqrt(0.5) * noise
        return Scores(values.tolist(), [self._rate(arm, config)] * size, [None] * size)

    def _rate(self, arm: str, config: Config) -> float:
        return config["lr"] * math.prod(p.rate_factor for p in self.parts if p.name in arm.split("+"))


class Ablated(NamedTuple):
    report: AblationReport | None
    outcome: Outcome
    runs: int


def planned_stack(world: StackWorld, options: Options) -> PlannedComparison:
    """Return the comparison of all the world's parts with the baseline, as a sweep would plan it."""
    singles = pairings(world, world.parts)
    parts = tuple(replace(each.idea.parts[0], space={each.idea.name: STRENGTHS}) for each in singles)
    track, baseline = replace(singles[0].track, grid={"lr": RATES}), singles[0].baseline
    stack = Arm("+".join(part.name for part in parts), parts)
    plan = make_plan(track, baseline, stack, Grids())
    entry = PlannedComparison(track, baseline, stack, plan)
    return with_parts(entry, options) if options.ablate else entry


def ablate(world: StackWorld, options: Options) -> Ablated:
    """Run one sweep of the stack through the protocol and the analysis, and count its runs."""
    entry, campaign = planned_stack(world, options), FollowedCampaign(options.design(), 1)
    arms = {"baseline": entry.baseline, "idea": entry.idea, **dict(enumerate(entry.plan.rests))}
    runs = set()
    campaign.begin(0, entry.plan)
    for _, needs in campaign.requests():
        runs |= {(n.role, n.phase, canonical(n.config), seed) for n in needs for seed in n.seeds}
        campaign.answer(0, [world.scores(Idea(arms[n.role].name), n.phase, n.config, n.seeds) for n in needs])
    [outcome] = campaign.outcomes()
    assert outcome
    return Ablated(outcome.ablation and ablation_report(outcome.ablation), outcome, len(runs))
