"""How often raybench is wrong, and how often it finds what is there, on scores with a known truth.

python -m benchmarks.calibration [--scale 0.1] [--only WORD]
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest

from benchmarks.simulation import Idea, Unchecked, World, decide, reported_verdicts, skewed
from raybench.inputs.options import Options
from raybench.protocol.design import ALPHA, Design
from raybench.protocol.outcome import Outcome
from raybench.stats.pairs import Pairs

CLAIMS = ("helps", "harms")
FIRST_WORLD = 2_000_000
"""The race's constants were chosen on worlds with lower numbers, which would flatter them."""


@dataclass(frozen=True)
class Study:
    name: str
    sweeps: int
    ideas: int = 1
    counted: tuple[str, ...] = CLAIMS
    """A sweep counts if any idea gets one of these verdicts."""
    idea: dict[str, Any] = field(default_factory=dict)
    world: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    replication: int | None = None


class Tally(NamedTuple):
    hits: int
    """The number of sweeps that count."""
    seeds: float
    runs: float


REAL = {"counted": ("helps",), "sweeps": 1000}
GAPS = (0.25, 0.5, 1.0)
KNOBS = {
    **{f"3 values {gap:g} sd apart": {"costs": (0.0, gap, 2 * gap)} for gap in GAPS},
    **{
        f"trainers, 3 values {gap:g} sd apart": {"costs": (0.0, gap, 2 * gap), "trainers": True}
        for gap in GAPS
    },
    **{
        f"trainers, 1 value {gap:g} sd ahead of 7": {"costs": (0.0, *[gap] * 7), "trainers": True}
        for gap in GAPS
    },
}
"""Both arms have the same knob, and are equally good at its best value."""
FRESH = {"noise_by_config": True}
STUDIES = [
    Study("200 null ideas", 300, 200),
    Study("1 null idea", 2000),
    Study("1 null idea, --wins-only", 2000, options={"wins_only": True}),
    *(
        Study(f"1 equally good idea, fixed test set with luck {luck:g}", 4000, world={"test_set_luck": luck})
        for luck in (0.05, 0.3, 1.0)
    ),
    *(Study(f"knob: {name}", 4000, world=world) for name, world in KNOBS.items()),
    Study("10 null ideas, skewed scores", 500, 10, world={"baseline_noise": skewed, "idea_noise": skewed}),
    Study("10 null ideas, only the ideas skewed", 500, 10, world={"idea_noise": skewed}),
    Study("10 null ideas, tied scores", 500, 10, world={"resolution": 2.0}),
    Study("10 null ideas, 3% of runs diverge", 500, 10, world={"divergence": 0.03}),
    Study(
        "1 idea that only scales the rate by 0.5", 1000, idea={"rate_factor": 0.5}, world={"curvature": 2.0}
    ),
    Study(
        "1 idea worse by the margin, called `no worse`",
        2000,
        counted=("no worse",),
        idea={"gain": -0.5},
        options={"margin": 0.5, "claim": "no-worse"},
    ),
    Study(
        "1 idea better by the margin, called `no effect`",
        1000,
        1,
        ("no effect",),
        {"gain": 0.5},
        options={"margin": 0.5},
    ),
    Study("power: dz 0.8", **REAL, idea={"gain": 0.8}),
    Study("power: dz 0.8, fresh noise in the cross-check", **REAL, idea={"gain": 0.8}, world=FRESH),
    Study("power: dz 0.5", **REAL, idea={"gain": 0.5}),
    Study("power: dz 0.5, fresh noise in the cross-check", **REAL, idea={"gain": 0.5}, world=FRESH),
    *(
        Study(f"power: dz 0.8, knob: {name}", 500, counted=("helps",), idea={"gain": 0.8}, world=world)
        for name, world in KNOBS.items()
        if "3 values" in name
    ),
    *(
        Study(
            f"power: dz 0.8, fixed test set with luck {luck:g}",
            **REAL,
            idea={"gain": 0.8},
            world={"test_set_luck": luck},
        )
        for luck in (0.05, 0.3)
    ),
    *(
        Study(f"power: dz 0.8, replication {j}", 200, counted=("helps",), idea={"gain": 0.8}, replication=j)
        for j in (1, 10)
    ),
]


def run_study(
    study: Study, sweeps: int, *, v1: bool = False, checked: bool = True, reported: int = 1
) -> Tally:
    """Run a study. Its first `reported` sweeps also go through a real lake."""
    options = {"protocol": "v1"} if v1 else {**study.options, "replicate": bool(study.replication)}
    # Protocol v1 tunes on the test seeds, and what that costs shows only if configs differ in their luck.
    settings = {**study.world, **FRESH} if v1 else study.world
    ideas = [Idea(f"idea{n}", **study.idea) for n in range(study.ideas)]
    design = Options(**options).design()
    if not checked:
        design = Unchecked(**vars(design))
    if not checked or (study.replication or 1) > 1:
        reported = 0  # The command has no such protocol, and a new lake's replication is its first.
    hits, seeds, runs = 0, [], 0
    for number in range(sweeps):
        world = World(FIRST_WORLD + number, **settings)
        outcomes = decide(world, ideas, design, study.replication)
        verdicts = [outcome.verdict for outcome in outcomes]
        if number < reported and reported_verdicts(world, ideas, **options) != verdicts:
            raise AssertionError(
                "the driver, the lake and the analysis report other verdicts than the protocol"
            )
        hits += any(verdict in study.counted for verdict in verdicts)
        seeds += [len(outcome.looks[-1].seeds) for outcome in outcomes]
        runs += sum(map(len, world.asked.values()))
    return Tally(hits, float(np.mean(seeds)), runs / sweeps)


def shown_pairs(world: World, idea: Idea, outcome: Outcome) -> Pairs:
    arms = ((None, outcome.baseline.best), (idea, outcome.idea.best))
    baseline, mine = (world.scores(arm, "test", config, outcome.shown.seeds).metrics for arm, config in arms)
    return Pairs(baseline, mine, lower_is_better=True)


def run_fixed_lake(number: int, calls: int) -> tuple[int, int]:
    """Replicate each win of null ideas on one fixed test set. Count those that win again, and replicate."""
    world, wins, again, replicated = World(number, test_set_luck=0.3), 0, 0, 0
    for call in range(calls):
        idea = Idea(f"idea{call}")
        if decide(world, [idea], Design(wins_only=True))[0].verdict == "helps":
            wins += 1
            [outcome] = decide(world, [idea], Design(replicate=True), replication=wins)
            again += outcome.verdict == "helps"
            replicated += outcome.replicated
    return again, replicated


def inflation(gain: float, sweeps: int) -> tuple[float, float]:
    """Among wins, return the mean gain and the mean lower end of its 95% interval, over the true gain."""
    shown = []
    for number in range(sweeps):
        world, idea = World(number), Idea("real", gain)
        [outcome] = decide(world, [idea], Design())
        if outcome.verdict == "helps":
            pairs = shown_pairs(world, idea, outcome)
            shown.append((pairs.gain, -pairs.interval(ALPHA)[1]))
    mean, lower_end = np.mean(shown, axis=0) / gain
    return mean, lower_end


def run_loop(number: int, calls: int, *, v1: bool = False) -> tuple[int, int]:
    """Wins, and replicated wins, of a loop that edits its best null idea and replicates every win."""
    world = World(number, noise_by_config=v1)
    design = Design(protocol="v1") if v1 else Design()
    best, best_score, wins, replicated = None, np.inf, 0, 0
    for call in range(calls):
        idea = Idea(f"edit{call}", parent=best)
        [outcome] = decide(world, [idea], design)
        if (score := shown_pairs(world, idea, outcome).mean) < best_score:
            best, best_score = idea, score
        if outcome.verdict == "helps":
            wins += 1
            if not v1:
                replicated += decide(world, [idea], Design(replicate=True), replication=wins)[0].replicated
    return wins, replicated


def share(hits: int, trials: int) -> str:
    low, high = binomtest(hits, trials).proportion_ci()
    return f"{hits / trials:.1%} ({low:.1%} to {high:.1%})"


def rows(scale: float, only: str) -> Iterator[tuple[Any, ...]]:
    def scaled(count: int) -> int:
        return max(1, round(count * scale))

    for study in (study for study in STUDIES if only in study.name):
        sweeps, fewer = scaled(study.sweeps), scaled(min(study.sweeps, 500 if study.ideas < 200 else 50))
        hits, seeds, runs = run_study(study, sweeps)
        unchecked = v1 = ""
        if study.ideas == 1 and not (study.options or study.replication):
            plain = run_study(study, fewer, checked=False)
            unchecked = f"{plain.hits / fewer:.1%}, {plain.runs:.0f} runs"
        if not (study.options or study.replication):
            v1 = f"{run_study(study, fewer, v1=True, reported=int(study.ideas < 200)).hits / fewer:.1%}"
        yield study.name, sweeps, share(hits, sweeps), f"{seeds:.1f}", f"{runs:.0f}", unchecked, v1
    if only in "loops":
        loops = scaled(80)
        wins, replicated = np.array([run_loop(number, 300) for number in range(loops)]).T
        old = np.mean([run_loop(number, 300, v1=True)[0] for number in range(math.ceil(loops / 10))])
        yield (
            "loops of 300 calls: `helps`",
            loops,
            f"{wins.mean():.0f} a loop",
            "",
            "",
            "",
            f"{old:.0f} a loop",
        )
        yield "loops of 300 calls: any `replicated`", loops, share(np.count_nonzero(replicated), loops)
    if only in "lakes":
        lakes = scaled(100)
        again, replicated = np.count_nonzero([run_fixed_lake(number, 300) for number in range(lakes)], axis=0)
        yield "lakes of 300 ideas, fixed test set: any win that wins again", lakes, share(again, lakes)
        yield "lakes of 300 ideas, fixed test set: any `replicated`", lakes, share(replicated, lakes)
    if only in "inflation":
        for gain in (0.2, 0.5, 0.8):
            ratios = "gain {:.2f}×, lower end {:.2f}×".format(*inflation(gain, max(50, scaled(1000))))
            yield f"inflation: dz {gain:g}", max(50, scaled(1000)), ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the full number of sweeps")
    parser.add_argument("--only", default="", help="run the studies with this in their name")
    arguments = parser.parse_args()
    print(
        "| Study | Sweeps | Default (95% interval) | Seeds | Runs | No cross-check | v1 |\n"
        + "|---" * 7
        + "|"
    )
    for row in rows(arguments.scale, arguments.only):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    main()
