"""How often a speed-up's interval covers the truth, and what is said of a ladder whose truth is known.

python -m benchmarks.speedups [--sweeps 300] [--protocol lean] [--only WORD]
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from benchmarks.curves import CURVES, USUAL_WIDTH, CurveWorld, follow, ladder_plans, speedup_plan
from benchmarks.simulation import skewed
from raybench.inputs.options import Options
from raybench.protocol.design import Design
from raybench.stats.means import Estimate
from raybench.stats.trend import Shape

WIDTHS = (32, 64, 128)
WORDS = (*get_args(Shape), "harm")
"""The last counts all that is claimed of a harm."""
SD = CurveWorld.sd
FIRST_WORLD = 10_000
"""The method was developed on worlds with lower numbers."""


def heavy(generator: np.random.Generator, size: int) -> np.ndarray:
    """Student's t with 3 degrees of freedom, scaled to an sd of 1."""
    return generator.standard_t(3, size) / math.sqrt(3)


def line(first: float, last: float) -> Any:
    """Return a gain, given in sd, that is linear in the log of the width."""
    return lambda width: SD * (first + (last - first) * math.log2(width / WIDTHS[0]) / (len(WIDTHS) - 1))


SPEEDUPS: dict[str, dict[str, Any]] = {
    **{f"{truth:g}×, power law": {"speedup": truth} for truth in (0.6, 1, 1.1, 2, 3.3)},
    **{f"1.7×, {curve}": {"speedup": 1.7, "curve": curve} for curve in list(CURVES)[1:]},
    "1.7×, a tenth of the noise": {"speedup": 1.7, "sd": SD / 10},
    "1.7×, a tenth of the noise, plateau": {"speedup": 1.7, "sd": SD / 10, "curve": "plateau, then a drop"},
    "1.7×, five times the noise": {"speedup": 1.7, "sd": SD * 5},
    "1.7×, skewed noise": {"speedup": 1.7, "noise": skewed},
    "1.7×, heavy tails": {"speedup": 1.7, "noise": heavy},
    "1.7×, idea 3 times as noisy": {"speedup": 1.7, "idea_noise": 3},
    "1.7×, rates hard to tell apart": {"speedup": 1.7, "curvature": 0.3},
    "1.7×, fixed test set": {"speedup": 1.7, "test_set_luck": 0.5},
    "1.1×, only the ideas that won": {"speedup": 1.1, "sd": SD * 3, "winners": True},
}
LADDERS: dict[str, dict[str, Any]] = {
    "no gain": {},
    "flat, 1 sd": {"gain": line(1, 1)},
    "flat, 3 sd": {"gain": line(3, 3)},
    "flat, 10 sd": {"gain": line(10, 10)},
    "flat, 3 sd, rates hard to tell apart": {"gain": line(3, 3), "curvature": 0.3},
    "flat, 3 sd, the idea's luck shared by rungs": {"gain": line(3, 3), "luck_of_idea": 2},
    "flat, 3 sd, skewed noise": {"gain": line(3, 3), "noise": skewed},
    "flat, 3 sd, fixed test set": {"gain": line(3, 3), "test_set_luck": 0.5},
    "flat in units, while the score halves": {
        "gain": line(3, 3),
        "scale": lambda w: (w / USUAL_WIDTH) ** -0.5,
    },
    "flat as a share, while the score halves": {"speedup": 1.3, "scale": lambda w: (w / USUAL_WIDTH) ** -0.5},
    "fades from 3 to 1.5 sd": {"gain": line(3, 1.5)},
    "fades from 3 sd to 0": {"gain": line(3, 0)},
    "fades from 10 sd to 0": {"gain": line(10, 0)},
    "grows from 1 to 4 sd": {"gain": line(1, 4)},
    "reverses from 3 to -3 sd": {"gain": line(3, -3)},
}


def covers(estimate: Estimate, truth: float) -> bool:
    return (estimate.low or 0) <= truth <= (estimate.high or math.inf)


def speedup_study(design: Design, sweeps: int, *, winners: bool = False, **world: Any) -> dict[str, float]:
    """Return the coverage, the median estimate, the median ratio of the two ends, and the mean added runs."""
    found, runs, design = [], [], replace(design, wins_only=winners)
    for number in range(FIRST_WORLD, FIRST_WORLD + 100 * sweeps):
        task = CurveWorld(number, **world)
        [outcome] = follow([speedup_plan(task)], design, task.answer)
        if outcome.speedup:
            found.append(outcome.speedup.estimate())
            runs.append(sum('"steps"' in run[2] or run[3] in outcome.speedup.seeds for run in task.runs))
        if len(found) == sweeps:
            break
    return {
        "covered": float(np.mean([covers(estimate, task.speedup) for estimate in found])),
        "estimate": float(np.median([estimate.value for estimate in found if estimate.value])),
        "width": float(np.median([high / low if low and high else math.inf for _, low, high in found])),
        "runs": float(np.mean(runs)),
    }


def ladder_study(design: Design, sweeps: int, **world: Any) -> Counter[str]:
    """Count the shapes that are claimed."""
    shapes: Counter[str] = Counter()
    for number in range(FIRST_WORLD, FIRST_WORLD + sweeps):
        task = CurveWorld(number, **world)
        first, *_ = follow(ladder_plans(task, WIDTHS), design, task.answer)
        assert first.ladder and first.ladder.trend
        word = first.ladder.trend.word
        shapes[word if word in WORDS else "harm"] += 1
    return shapes


def rows(design: Design, sweeps: int, only: str) -> Iterator[list[str]]:
    yield ["True speed-up", "Covered", "Median estimate", "High end / low end", "Added runs"]
    for name, world in SPEEDUPS.items():
        if only in f"speed-up {name}":
            covered, estimate, width, runs = speedup_study(design, sweeps, **world).values()
            yield [name, f"{covered:.1%}", f"{estimate:.2f}", f"{width:.2f}", f"{runs:.0f}"]
    yield ["True gain", *WORDS]
    for name, world in LADDERS.items():
        if only in f"ladder {name}":
            shapes = ladder_study(design, sweeps, **world)
            yield [name, *(f"{shapes[shape] / sweeps:.1%}" for shape in WORDS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=300, help="the sweeps of each study")
    parser.add_argument("--protocol", default="default")
    parser.add_argument("--only", default="", help="run the studies with this in their name")
    arguments = parser.parse_args()
    for row in rows(Options(protocol=arguments.protocol).design(), arguments.sweeps, arguments.only):
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
