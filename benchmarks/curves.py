"""Made-up learning curves with a known speed-up and a known trend, fed to raybench's own protocol.

A score is lower when better. It is a curve of the run's length, plus a penalty for a rate that is not the
best for that length and width, plus the seed's luck, which both arms and all rungs share, plus the run's own
noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from benchmarks.simulation import BLOCKS, Noise, gaussian
from raybench.plugins.space import Config, Grid, canonical
from raybench.protocol.design import Design
from raybench.protocol.follow_ups import FollowedCampaign
from raybench.protocol.needs import Need, Scores
from raybench.protocol.outcome import Outcome, Role
from raybench.protocol.plan import Length, Plan, Rung

USUAL_STEPS = 1000
USUAL_WIDTH = 32
RATES = Grid([0.001, 0.003, 0.01, 0.03, 0.1])
PLAN = Plan({"lr": RATES}, {"lr": RATES})
SEED_BLOCK = 100
"""Noise is drawn for this many seeds at once."""

CURVES: dict[str, Callable[[float], float]] = {
    "power law": lambda length: 2 + length**-0.5,
    "exponential": lambda length: 2 + 2 * math.exp(-length),
    "plateau, then a drop": lambda length: 2 + 1 / (1 + (length / 1.5) ** 4),
    "overfits beyond 3×": lambda length: 2 + length**-0.5 + 0.1 * length,
}
"""The score at a multiple of the usual length."""


@dataclass
class CurveWorld:
    """One task and one idea, with all the luck of their runs."""

    number: int
    """This seeds everything."""
    curve: str = "power law"
    speedup: float = 1.0
    """The idea scores as the baseline does when it trains this many times as long."""
    gain: Callable[[float], float] = lambda width: 0.0
    """What the idea takes off the score besides, at each width."""
    scale: Callable[[float], float] = lambda width: 1.0
    """What multiplies both arms' scores at each width."""
    sd: float = 0.03
    """The standard deviation of the difference between two runs on one seed."""
    noise: Noise = gaussian
    idea_noise: float = 1.0
    """How many times as noisy the idea is."""
    luck_of_idea: float = 0.0
    """The sd of the idea's luck on a seed, in `sd`, which is the same at every rung."""
    curvature: float = 1.0
    """What a rate three times too large or too small costs, in `sd`."""
    test_set_luck: float = 0.0
    """The sd of a config's luck on a fixed test set, in `sd`."""
    runs: set[tuple[Any, ...]] = field(default_factory=set, repr=False)
    _drawn: dict[tuple[Any, ...], np.ndarray] = field(default_factory=dict, repr=False)

    def scores(self, role: Role, phase: str, config: Config, seeds: range) -> Scores:
        is_idea, width = role == "idea", config.get("width", USUAL_WIDTH)
        length = config.get("steps", USUAL_STEPS) / USUAL_STEPS * (self.speedup if is_idea else 1)
        best_rate = 0.01 * 3 ** self._draw(gaussian, "rate")[0].clip(-1, 1)
        best_rate *= (length * width / USUAL_WIDTH) ** -0.3
        # The grid's best rate has no penalty, so that the truth does not depend on where its values lie.
        misses = [math.log(rate / best_rate, 3) ** 2 for rate in (config["lr"], *RATES.values, 3e-4, 0.3)]
        mean = CURVES[self.curve](length) + self.sd * self.curvature * (misses[0] - min(misses[1:]))
        key = (role, phase, canonical(config))
        self.runs.update((*key, seed) for seed in seeds)
        luck = 2 * self._on(seeds, gaussian, phase) + self._on(seeds, self.noise, *key) * math.sqrt(0.5) * (
            self.idea_noise if is_idea else 1
        )
        if is_idea:
            luck += self.luck_of_idea * self._on(seeds, gaussian, "idea", phase)
        values = (mean + self.sd * luck) * self.scale(width) - is_idea * self.gain(width)
        if not self.test_set_luck:
            return Scores(values.tolist(), [config["lr"]] * len(seeds), [None] * len(seeds))
        spread = self.sd * self.test_set_luck * math.sqrt(BLOCKS)
        blocks = values[:, None] + spread * self._draw(gaussian, "blocks", *key)[:BLOCKS]
        return Scores(blocks.mean(axis=1).tolist(), [config["lr"]] * len(seeds), blocks.tolist())

    def answer(self, need: Need) -> Scores:
        return self.scores(*need)

    def _on(self, seeds: range, noise: Noise, *key: Any) -> np.ndarray:
        first, last = seeds[0] // SEED_BLOCK, seeds[-1] // SEED_BLOCK
        drawn = np.concatenate([self._draw(noise, block, *key) for block in range(first, last + 1)])
        return drawn[seeds[0] % SEED_BLOCK :][: len(seeds)]

    def _draw(self, noise: Noise, *key: Any) -> np.ndarray:
        if key not in self._drawn:
            seed = int.from_bytes(blake2b(repr((self.number, key)).encode(), digest_size=8).digest())
            self._drawn[key] = noise(np.random.default_rng(seed), SEED_BLOCK)
        return self._drawn[key]


def speedup_plan(world: CurveWorld) -> Plan:
    return replace(PLAN, fixed_test_set=bool(world.test_set_luck), length=Length("steps", USUAL_STEPS))


def ladder_plans(world: CurveWorld, widths: Sequence[int]) -> list[Plan]:
    spaces = {width: {"lr": RATES, "width": Grid([width])} for width in widths}
    return [
        Plan(space, space, fixed_test_set=bool(world.test_set_luck), rung=Rung("width", width, "curves", 0))
        for width, space in spaces.items()
    ]


def follow(plans: Sequence[Plan], design: Design, scores: Callable[[Need], Scores]) -> list[Outcome]:
    """Take one sweep through the protocol and its follow-ups."""
    campaign = FollowedCampaign(design, len(plans))
    for index, plan in enumerate(plans):
        campaign.begin(index, plan)
    for index, needs in campaign.requests():
        campaign.answer(index, list(map(scores, needs)))
    return [outcome for outcome in campaign.outcomes() if outcome]
