"""Calibrates the lean protocol: its false claims, its power and its runs, on made-up and on real scores.

    python -m benchmarks.lean [--repeats N] [--curves FILE]

Every verdict comes from raybench's own protocol. Gains are in standard deviations of one run. FILE is a CSV
of real runs with the columns `recipe`, `run`, `step` and `val_loss`.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks.simulation import Noise, gaussian, run_campaign, skewed
from raybench.plugins.space import Grid, canonical
from raybench.protocol.campaign import Campaign
from raybench.protocol.design import Bank, Design
from raybench.protocol.needs import Need, Scores
from raybench.protocol.plan import Plan

FIVE_RATES = Grid([0.001, 0.003, 0.01, 0.03, 0.1])
FIXED = Plan({}, {}, descends=False)
TUNED = Plan({"lr": FIVE_RATES}, {"lr": FIVE_RATES}, descends=False)
LEAN = Design("lean", tune_seeds=2)
MOST_SEEDS = 64
RUNS_OF_A_RECIPE = 18
"""The last look takes 10 runs of the baseline and 8 of the idea."""


def heavy_tailed(generator: np.random.Generator, size: int) -> np.ndarray:
    """Student's t with three degrees of freedom, scaled to sd 1."""
    return generator.standard_t(3, size) / math.sqrt(3)


def skewed_down(generator: np.random.Generator, size: int) -> np.ndarray:
    return -skewed(generator, size)


@dataclass(frozen=True)
class Setting:
    """A made-up comparison, in which lower is better."""

    gain: float = 0.0
    noise: Noise = gaussian
    idea_noise: float = 1.0
    """The idea's standard deviation over the baseline's."""
    step_cost: float | None = None
    """If given, both arms tune five rates, and a rate one step from the best costs this much."""
    resolution: float = 0.0
    divergence: float = 0.0
    seed_share: float = 0.0
    """The share of the variance that a seed gives to both arms alike."""
    timed: bool = False


class Result(NamedTuple):
    helps: float
    harms: float
    idea_runs: float
    runs: float


def scorer(setting: Setting, generator: np.random.Generator) -> Callable[[Any, Need], list[float | None]]:
    """Return a function that gives a named arm's scores for a need, the same whenever it is asked."""
    luck = defaultdict(lambda: setting.noise(generator, MOST_SEEDS))
    dice = defaultdict(lambda: generator.random(MOST_SEEDS))
    # The best rate lies anywhere between the middle value's neighbours, and rounding has any phase.
    best, offset = 0.01 * 10 ** generator.uniform(-0.5, 0.5), generator.random() * setting.resolution

    def score(arm: Any, need: Need) -> list[float | None]:
        key, is_idea = (arm, need.phase, canonical(need.config)), need.role == "idea"
        values = math.sqrt(1 - setting.seed_share) * luck[key] * (setting.idea_noise if is_idea else 1.0)
        values = values + math.sqrt(setting.seed_share) * luck[need.phase] + offset - setting.gain * is_idea
        values += (setting.step_cost or 0.0) * (2 * math.log10(need.config.get("lr", best) / best)) ** 2
        if setting.resolution:
            values = np.round(values / setting.resolution) * setting.resolution
        places = (seed % 10_000 for seed in need.seeds)
        return [None if dice[key][i] < setting.divergence else values[i] for i in places]

    return score


def one_verdict(score: Callable[[Any, Need], list[float | None]], plan: Plan, design: Design) -> Result:
    runs = set()

    def answer(_: int, need: Need) -> Scores:
        runs.update((need.role, need.phase, canonical(need.config), seed) for seed in need.seeds)
        return Scores(score(need.role, need))

    [outcome] = run_campaign(plan, design, answer)
    own = sum(run[0] == "idea" for run in runs)
    return Result(outcome.verdict == "helps", outcome.verdict == "harms", own, len(runs))


def study(setting: Setting, repeats: int, seed: int = 0) -> Result:
    """Return the shares of the two claims, and the mean runs, over many lakes with one idea each."""
    generator = np.random.default_rng(seed)
    plan, design = FIXED if setting.step_cost is None else TUNED, replace(LEAN, timed=setting.timed)
    return Result(
        *np.mean([one_verdict(scorer(setting, generator), plan, design) for _ in range(repeats)], 0)
    )


def halves(recipes: list[np.ndarray], gain: float, repeats: int) -> Result:
    """Split a recipe's real runs at random between the arms, and give the idea's half a gain."""
    generator, results = np.random.default_rng(0), []
    for repeat in range(repeats):
        losses = generator.permutation(recipes[repeat % len(recipes)])
        arms = {"baseline": losses, "idea": losses[::-1] - gain * losses.std(ddof=1)}
        results.append(one_verdict(lambda arm, need, arms=arms: arms[arm][need.seeds].tolist(), FIXED, LEAN))
    return Result(*np.mean(results, 0))


def unlucky_banks(lakes: int, *, grows: bool, ideas: int = 50) -> float:
    """Return the share of lakes in which five or more of 50 null ideas, one a sweep, get `helps`."""
    generator, unlucky = np.random.default_rng(0), 0
    for _ in range(lakes):
        score, wins = scorer(Setting(), generator), 0
        for idea in range(ideas):
            campaign = Campaign(LEAN, 1)
            campaign.begin(0, FIXED, bank=Bank(idea + 1 if grows else 1))
            for _, needs in campaign.requests():
                campaign.answer(0, [Scores(score(idea if n.role == "idea" else "bank", n)) for n in needs])
            wins += any(outcome and outcome.verdict == "helps" for outcome in campaign.outcomes())
        unlucky += wins >= 5
    return unlucky / lakes


SETTINGS = {
    "null, normal": Setting(),
    "null, heavy tails": Setting(noise=heavy_tailed),
    "null, skewed to worse": Setting(noise=skewed),
    "null, skewed to better": Setting(noise=skewed_down),
    "null, rounded to 2 sd": Setting(resolution=2.0),
    "null, 20% diverge": Setting(divergence=0.2),
    "null, seeds give 80% of the variance": Setting(seed_share=0.8),
    "null, --timed": Setting(timed=True),
    "null, idea 2x as noisy": Setting(idea_noise=2.0),
    "null, idea 3x as noisy": Setting(idea_noise=3.0),
    **{f"null, 5 rates, a step costs {cost:g}": Setting(step_cost=cost) for cost in (0.3, 1.0, 3.0, 10.0)},
    **{f"gain {gain}": Setting(gain=gain) for gain in (-20, -3, 1, 2, 3, 5)},
    "gain 3, --timed": Setting(gain=3, timed=True),
    **{f"gain 5, 5 rates, a step costs {cost:g}": Setting(5, step_cost=cost) for cost in (0.3, 3.0)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4000)
    parser.add_argument("--curves")
    given = parser.parse_args()

    def show(name: str, result: Result) -> None:
        claims = f"{result.helps:.1%} | {result.harms:.1%}"
        print(f"| {name} | {claims} | {result.idea_runs:.2f} | {result.runs:.1f} |")

    print("| Case | `helps` | `harms` | Idea's runs | All runs |\n|---|---|---|---|---|")
    for seed, (name, setting) in enumerate(SETTINGS.items()):
        show(name, study(setting, given.repeats // (1 if setting.step_cost is None else 2), seed))
    if given.curves:
        finals = pl.read_csv(given.curves).sort("step").group_by("recipe", "run").last().sort("recipe", "run")
        recipes = [rows["val_loss"].to_numpy() for rows in finals.partition_by("recipe")]
        recipes = [losses for losses in recipes if losses.size >= RUNS_OF_A_RECIPE]
        for gain in (0, 3):
            show(f"{len(recipes)} real recipes, gain {gain}", halves(recipes, gain, given.repeats))
    for grows in (False, True):
        share = unlucky_banks(given.repeats // 10, grows=grows)
        print(f"Five or more false `helps` in 50 sweeps, {'growing' if grows else 'fixed'} bank: {share:.1%}")


if __name__ == "__main__":
    main()
