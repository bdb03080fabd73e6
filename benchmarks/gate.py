"""How the gate's own rule fares against "keep if lower", in simulated idea loops with a known truth.

python -m benchmarks.gate [--scale 0.1] [--only loops|others|level|power]

Scores and effects are in standard deviations of one run, and higher is better.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raybench.protocol.design import ALPHA
from raybench.protocol.gate import LOOKS, Experience, Ruling, judge
from raybench.protocol.seeds import SEEDS_TO_DIFFER

RUNS = 300
USELESS_BELOW = 0.3
FIRST_LOOP = 1_000_000
"""The rule's constants were fitted to the early and the late world on other seeds, which would flatter it."""
MOST_RUNS = max(LOOKS[-1].candidate, SEEDS_TO_DIFFER)

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def normal(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.normal(size=shape)


def heavy_tailed(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.standard_t(3, shape) / math.sqrt(3)


def skewed(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return noise whose long tail is on the bad side, as that of a loss is."""
    return 1 - random.exponential(size=shape)


def nothing(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape)


def edits(good: float, gain: float, harmless: float, loss: float) -> Draw:
    """Return effects of which some gain Exp(`gain`), some are about 0, and the rest lose Exp(`loss`)."""

    def draw(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        kind, size = random.random(shape), random.exponential(size=shape)
        about_zero = random.normal(0, 0.1, shape)
        return np.select([kind < good, kind < good + harmless], [gain * size, about_zero], -loss * size)

    return draw


@dataclass(frozen=True)
class LoopWorld:
    """The true effects of a loop's edits, each on the incumbent of its time, and the noise of their runs."""

    name: str
    effects: Draw
    noise: Draw = normal
    spread: Callable[[np.random.Generator, int], np.ndarray] = lambda _, arms: np.ones(arms)
    """The sd of each arm's runs, the first incumbent's first."""
    step: float = 0.0
    """The step to which scores are rounded."""


EARLY = LoopWorld("Early", edits(0.12, 3, 0.23, 4))
LATE = LoopWorld("Late", edits(0.08, 1.2, 0.37, 1.5))
OTHERS = (
    LoopWorld(
        "Early, turning late after 100 edits",
        lambda r, shape: np.where(np.arange(*shape) < 100, EARLY.effects(r, shape), LATE.effects(r, shape)),
    ),
    LoopWorld("3% gain Exp(5), 10% about 0, the rest lose Exp(3)", edits(0.03, 5, 0.1, 3)),
    LoopWorld("30% gain Exp(2), 30% about 0, the rest lose Exp(2)", edits(0.3, 2, 0.3, 2)),
    LoopWorld("12% gain Exp(20), 23% about 0, the rest lose Exp(30)", edits(0.12, 20, 0.23, 30)),
    LoopWorld("8% gain Exp(1.2), none about 0, the rest lose Exp(1.5)", edits(0.08, 1.2, 0, 1.5)),
    LoopWorld("5% gain Exp(1.5), 80% about 0, the rest lose Exp(1.5)", edits(0.05, 1.5, 0.8, 1.5)),
    LoopWorld("Every effect from N(−1, 1)", lambda r, shape: r.normal(-1, 1, shape)),
    LoopWorld("None gain, 40% about 0, the rest lose Exp(1)", edits(0, 0, 0.4, 1)),
    replace(LATE, name="Late, heavy-tailed noise", noise=heavy_tailed),
    replace(LATE, name="Late, skewed noise", noise=skewed),
    replace(LATE, name="Late, scores rounded to 2 sd", step=2),
    replace(LATE, name="Late, each edit's sd from 0.5 to 2", spread=lambda r, n: 2 ** r.uniform(-1, 1, n)),
)
NULL = LoopWorld("Normal noise", nothing)
NULLS = (
    NULL,
    replace(NULL, name="Heavy-tailed noise", noise=heavy_tailed),
    replace(NULL, name="Skewed noise", noise=skewed),
    replace(NULL, name="Scores rounded to 2 sd", step=2),
    LoopWorld(
        "Nine edits that lose 2 sd before each harmless one",
        lambda _, shape: np.where(np.arange(*shape) % 10, -2.0, 0.0),
    ),
    *(
        LoopWorld(
            f"Every tenth edit harmless and {times}× as noisy, the rest losing 2 sd",
            lambda _, shape: np.where(np.arange(*shape) % 10, -2.0, 0.0),
            spread=lambda _, arms, times=times: np.where(np.arange(arms) % 10 == 1, times, 1.0),
        )
        for times in (2, 3)
    ),
)


class Loop:
    """One loop's edits and the luck of all their runs. Every rule meets the same."""

    def __init__(self, world: LoopWorld, number: int, edits: int = RUNS) -> None:
        random = np.random.default_rng([FIRST_LOOP + number, *world.name.encode()])
        self.effects: list[float] = world.effects(random, (edits,)).tolist()
        luck = world.noise(random, (edits + 1, MOST_RUNS)) * world.spread(random, edits + 1)[:, None]
        self._luck, self._step = luck.tolist(), world.step
        self._start = random.uniform(10, 20)

    def scores(self, arm: int, level: float, runs: int) -> list[float]:
        """Return the first scores of an arm whose true gain is `level`. Arm 0 is the first incumbent."""
        scores = [self._start + level + luck for luck in self._luck[arm][:runs]]
        return [self._step * round(score / self._step) for score in scores] if self._step else scores


class Step(NamedTuple):
    """One edit's true effect, whether it was kept, and the runs that were spent on it."""

    effect: float
    kept: bool
    runs: int


def keep_if_lower(loop: Loop) -> Iterator[Step]:
    """Run each edit once, and keep it if it beats the score that the incumbent was kept for."""
    level, best = 0.0, loop.scores(0, 0, 1)
    for arm, effect in enumerate(loop.effects, 1):
        score = loop.scores(arm, level + effect, 1)
        yield Step(effect, score > best, 1 + (arm == 1))
        if score > best:
            level, best = level + effect, score


def gated(loop: Loop, alpha: float = ALPHA) -> Iterator[Step]:
    """Put each edit through the product's rule."""
    experience, level, incumbent = Experience(lower_is_better=False), 0.0, 0
    for arm, effect in enumerate(loop.effects, 1):
        judging = judge(experience, alpha)
        try:
            wanted = next(judging)
            while True:
                own = loop.scores(arm, level + effect, wanted.candidate)
                wanted = judging.send((own, loop.scores(incumbent, level, wanted.incumbent)))
        except StopIteration as stop:
            ruling: Ruling = stop.value
        yield Step(effect, ruling.keep, len(ruling.candidate) + len(ruling.incumbent) - len(experience.bank))
        experience.add(ruling)
        if ruling.keep:
            level, incumbent = level + effect, arm


class Climb(NamedTuple):
    """What a rule achieved with a loop's runs."""

    candidates: float
    useless: float
    gain: float


def climb(steps: Iterator[Step]) -> Climb:
    """Follow a loop until its runs are spent. An edit whose runs do not all fit is not kept."""
    spent, done = 0, []
    for step in steps:
        if (spent := spent + step.runs) > RUNS:
            break
        done.append(step)
    kept = [step.effect for step in done if step.kept]
    return Climb(len(done), sum(effect < USELESS_BELOW for effect in kept), sum(kept))


def race(world: LoopWorld, loops: int, alphas: Sequence[float]) -> list[np.ndarray]:
    """Return a row of `Climb` for each loop: first of "keep if lower", and then of the gate at each level."""
    rows = [
        [climb(keep_if_lower(loop)), *(climb(gated(loop, alpha)) for alpha in alphas)]
        for loop in (Loop(world, number) for number in range(loops))
    ]
    return list(np.array(rows, dtype=float).transpose(1, 0, 2))


def ratio(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Return the ratio of two paired means, with its 95% interval by the delta method."""
    value = ours.mean() / theirs.mean()
    reach = 1.96 * (ours - value * theirs).std() / math.sqrt(ours.size) / abs(theirs.mean())
    return f"{value:.1%} ± {100 * reach:.1f}"


def false_keeps(world: LoopWorld, loops: int, alpha: float, edits: int) -> float:
    """Return the share of the edits with no effect that are kept, in loops of this many edits."""
    steps = (step for number in range(loops) for step in gated(Loop(world, number, edits), alpha))
    return float(np.mean([step.kept for step in steps if not step.effect]))


def power(effect: float, loops: int, alpha: float) -> tuple[float, float]:
    """Return how often an edit with this effect is kept, and its runs, as the 31st of an early loop."""
    world = LoopWorld("power", lambda r, _: np.append(EARLY.effects(r, (30,)), effect))
    last = [list(gated(Loop(world, number, 31), alpha))[-1] for number in range(loops)]
    return float(np.mean([step.kept for step in last])), float(np.mean([step.runs for step in last]))


Table = Iterator[Sequence[str]]
LOOP_ALPHA = 0.25


def loops_table(scale: float) -> Table:
    yield "World", "Rule", "Runs a candidate", "Useless edits kept", "As a share", "True gain", "As a share"
    alphas = (ALPHA, LOOP_ALPHA, 0.5)
    for world in (EARLY, LATE):
        plain, *gates = race(world, math.ceil(1000 * scale), alphas)
        for name, rows in zip(
            ["Keep if lower", *(f"The gate at {alpha}" for alpha in alphas)], [plain, *gates], strict=True
        ):
            mean = Climb(*rows.mean(axis=0))
            useless, gain = ("" if rows is plain else ratio(rows[:, i], plain[:, i]) for i in (1, 2))
            runs = f"{RUNS / mean.candidates:.2f}"
            yield world.name, name, runs, f"{mean.useless:.2f}", useless, f"{mean.gain:.1f}", gain


def others_table(scale: float) -> Table:
    yield "World", "Keep if lower", f"The gate at {ALPHA}", f"The gate at {LOOP_ALPHA}"
    for world in OTHERS:
        means = [
            Climb(*rows.mean(axis=0)) for rows in race(world, math.ceil(200 * scale), (ALPHA, LOOP_ALPHA))
        ]
        yield world.name, *(f"{m.gain:.1f}, {m.useless:.1f}, {RUNS / m.candidates:.2f}" for m in means)


def level_table(scale: float) -> Table:
    cases = [(alpha, edits) for alpha in (ALPHA, LOOP_ALPHA) for edits in (1, 100)]
    yield "Edits", *(f"{alpha}, {'first call' if edits == 1 else 'long loop'}" for alpha, edits in cases)
    for world in NULLS:
        loops = {1: math.ceil(5000 * scale), 100: math.ceil(200 * scale)}
        yield world.name, *(f"{false_keeps(world, loops[edits], a, edits):.1%}" for a, edits in cases)


def power_table(scale: float) -> Table:
    effects = (-3, 0, 1, 2, 3, 5, 10)
    yield "True gain, in sd", *map(str, effects)
    for alpha in (ALPHA, LOOP_ALPHA):
        found = (power(effect, math.ceil(500 * scale), alpha) for effect in effects)
        yield f"Kept at {alpha} (runs)", *(f"{kept:.0%} ({runs:.1f})" for kept, runs in found)


TABLES = {"loops": loops_table, "others": others_table, "level": level_table, "power": power_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the full number of loops")
    parser.add_argument("--only", choices=TABLES, help="print this table alone")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else TABLES:
        for number, row in enumerate(TABLES[name](arguments.scale)):
            print(f"| {' | '.join(row)} |" + ("" if number else f"\n{'|---' * len(row)}|"), flush=True)
        print()


if __name__ == "__main__":
    main()
