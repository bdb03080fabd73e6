"""How often raybench is wrong, and how often it finds what is there, on scores with a known truth.

python -m benchmarks.calibration [--scale 0.1] [--only WORD]
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import binomtest

from benchmarks.simulation import Idea, World, decide, reported_verdicts, skewed
from raybench.inputs.options import Options
from raybench.protocol.design import Design

CLAIMS = ("helps", "harms")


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


REAL = {"counted": ("helps",), "sweeps": 2000}
STUDIES = [
    Study("200 null ideas", 500, 200),
    Study("1 null idea", 2000),
    Study("1 null idea, --wins-only", 2000, options={"wins_only": True}),
    Study("1 equally good idea, fixed test set", 2000, world={"test_set_luck": 0.3}),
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
    Study(
        "power: dz 0.8, fresh noise in the cross-check",
        **REAL,
        idea={"gain": 0.8},
        world={"noise_by_config": True},
    ),
    Study("power: dz 0.5", **REAL, idea={"gain": 0.5}),
    Study("power: dz 0.8, fixed test set", **REAL, idea={"gain": 0.8}, world={"test_set_luck": 0.3}),
]


def run_study(study: Study, sweeps: int, *, v1: bool = False, reported: int = 1) -> tuple[int, float]:
    """How many sweeps count, and the mean seeds. The first `reported` also go through a real lake."""
    options = {"protocol": "v1"} if v1 else study.options
    # Protocol v1 tunes on the test seeds, and what that costs shows only if configs differ in their luck.
    settings = {**study.world, "noise_by_config": True} if v1 else study.world
    ideas = [Idea(f"idea{n}", **study.idea) for n in range(study.ideas)]
    design, hits, seeds = Options(**options).design(), 0, []
    for number in range(sweeps):
        outcomes = decide(World(number, **settings), ideas, design)
        verdicts = [outcome.verdict for outcome in outcomes]
        if number < reported and reported_verdicts(World(number, **settings), ideas, **options) != verdicts:
            raise AssertionError(
                "the driver, the lake and the analysis report other verdicts than the protocol"
            )
        hits += any(verdict in study.counted for verdict in verdicts)
        seeds += [len(outcome.looks[-1].seeds) for outcome in outcomes]
    return hits, float(np.mean(seeds))


def run_loop(number: int, calls: int, *, v1: bool = False) -> tuple[int, int]:
    """Wins, and replicated wins, of a loop that edits its best null idea and replicates every win."""
    world = World(number, noise_by_config=v1)
    design = Design(protocol="v1") if v1 else Design()
    best, best_score, wins, replicated = None, np.inf, 0, 0
    for call in range(calls):
        idea = Idea(f"edit{call}", parent=best)
        [outcome] = decide(world, [idea], design)
        seeds = outcome.shown.seeds
        arms = ((idea, outcome.idea.best), (None, outcome.baseline.best))
        mine, theirs = (np.mean(world.scores(arm, "test", config, seeds).metrics) for arm, config in arms)
        if mine - theirs < best_score:
            best, best_score = idea, mine - theirs
        if outcome.verdict == "helps":
            wins += 1
            if not v1:
                replicated += decide(world, [idea], Design(replicate=True), replication=wins)[0].replicated
    return wins, replicated


def share(hits: int, trials: int) -> str:
    low, high = binomtest(hits, trials).proportion_ci()
    return f"{hits / trials:.1%} ({low:.1%} to {high:.1%})"


def rows(scale: float, only: str) -> Iterator[tuple[Any, ...]]:
    for study in (study for study in STUDIES if only in study.name):
        sweeps = max(1, round(study.sweeps * scale))
        hits, seeds = run_study(study, sweeps)
        v1 = (
            ""
            if study.options
            else f"{run_study(study, sweeps, v1=True, reported=int(study.ideas < 200))[0] / sweeps:.1%}"
        )
        yield study.name, sweeps, share(hits, sweeps), f"{seeds:.1f}", v1
    if only in "loops":
        loops = max(1, round(500 * scale))
        wins, replicated = np.array([run_loop(number, 300) for number in range(loops)]).T
        old = np.mean([run_loop(number, 300, v1=True)[0] for number in range(math.ceil(loops / 10))])
        yield "loops of 300 calls: `helps`", loops, f"{wins.mean():.0f} a loop", "", f"{old:.0f} a loop"
        yield (
            "loops of 300 calls: any `replicated`",
            loops,
            share(np.count_nonzero(replicated), loops),
            "",
            "",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the full number of sweeps")
    parser.add_argument("--only", default="", help="run the studies with this in their name")
    arguments = parser.parse_args()
    print("| Study | Sweeps | Default (95% interval) | Mean seeds | v1 |\n|---|---|---|---|---|")
    for row in rows(arguments.scale, arguments.only):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


if __name__ == "__main__":
    main()
