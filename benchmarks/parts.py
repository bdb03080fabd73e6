"""How often ablations, answers over several tracks and further metrics are right where the truth is known.

python -m benchmarks.parts [--sweeps 400] [--protocol lean] [--only WORD]
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from benchmarks.simulation import Idea, gaussian, skewed
from benchmarks.stacks import StackWorld, ablate
from raybench.analysis.document import BENCH_VERSIONS, DIRECTIONS, Document, LookReport
from raybench.analysis.further_metrics import further_metrics
from raybench.analysis.pooling import LIKE_TASKS, pooled
from raybench.inputs.options import Options
from raybench.protocol.campaign import Campaign
from raybench.protocol.design import Design
from raybench.protocol.needs import Scores
from raybench.protocol.outcome import ROLES, Outcome, Role
from raybench.protocol.plan import Plan

Arms = dict[Role, np.ndarray]
SEEDS = 64


def _parts(*gains: float, rate_factor: float = 1.0) -> list[Idea]:
    """Return parts a, b and c. The factor on the rate is b's."""
    return [
        Idea(name, gain, rate_factor if name == "b" else 1.0) for name, gain in zip("abc", gains, strict=True)
    ]


STACKS: dict[str, dict[str, Any]] = {
    "Gains of 3, 0 and −3": {"parts": _parts(3, 0, -3)},
    "The same, with skewed noise": {"parts": _parts(3, 0, -3), "noise": skewed},
    "Gains of 1, 0 and −1": {"parts": _parts(1, 0, -1)},
    "Three idle parts": {"parts": _parts(0, 0, 0)},
    "The idle part multiplies the rate by 10": {"parts": _parts(3, 0, -3, rate_factor=10)},
    "It multiplies it by 1.7, which the grid needs": {
        "parts": _parts(3, 0, -3, rate_factor=1.7),
        "best_rate": 0.017,
    },
    "Gains of 4 each": {"parts": _parts(4, 4, 4)},
    "Two of them overlap by 2, just inside the margin": {"parts": _parts(4, 4, 4), "overlap": 2.0},
    "Two of them do the same": {"parts": _parts(4, 4, 4), "overlap": 4.0},
}


class TaskFamily(NamedTuple):
    """Tracks of different units and directions. A gain is in percent, and a difference has an sd of 5%."""

    gain: float
    spread: float = 0.0
    """The sd of the true gain from one task to another."""
    sharing: float = 0.0
    """The correlation between two tracks' noise on the same seed."""
    tracks: int = 5
    noise: Any = gaussian


FAMILIES = {
    "No gain on any track": TaskFamily(0),
    "The same, with noise shared by the tracks": TaskFamily(0, sharing=0.8),
    "A gain of 2.5% on all": TaskFamily(2.5),
    "The same, with shared noise": TaskFamily(2.5, sharing=0.8),
    "The same, with skewed noise": TaskFamily(2.5, noise=skewed),
    "A gain of 15% on all": TaskFamily(15),
    "Gains of 0 ± 10% between tasks": TaskFamily(0, 10),
    "Gains of 20 ± 10% between tasks": TaskFamily(20, 10),
    "The same, on 3 tracks": TaskFamily(20, 10, tracks=3),
}


def within(truth: float, ends: Sequence[float | None]) -> bool:
    return (ends[0] is None or ends[0] <= truth) and (ends[1] is None or truth <= ends[1])


def stack_study(stack: dict[str, Any], protocol: str, sweeps: int) -> Counter[str]:
    """Count what ablations of this stack say. An interval's truth is that of the configs that were chosen."""
    counts: Counter[str] = Counter()
    for number in range(sweeps):
        # The lean test is unpaired, so to it a seed's luck would be more noise.
        world = StackWorld(number, **stack, seed_luck=float(protocol != "lean"))
        report, outcome, runs = ablate(world, Options(protocol=protocol, ablate=True))
        assert report
        whole, wrong, found = world.truth("a+b+c", outcome.idea.best), False, True
        for position, (part, told) in enumerate(zip(world.parts, report.parts, strict=True)):
            gain = part.gain - world.overlap * (position < 2)
            claim = "helps" if gain > 0 else "harms" if gain < 0 else None
            wrong |= (
                told.verdict in ("helps", "harms", "no effect" if claim else None) and told.verdict != claim
            )
            found &= claim in (None, told.verdict)
            counts["covered"] += within(whole - world.truth(told.without, told.best_cfg or {}), told.ci95)
        counts.update({"wrong": wrong, "told apart": found and not wrong, "runs": runs, report.adds_up: 1})
    return counts


def judged(tracks: Sequence[tuple[Arms, bool]], design: Design) -> list[Outcome]:
    """Return the outcomes of one sweep of an idea with no knobs, given each track's scores and direction."""
    campaign = Campaign(design, len(tracks))
    for index, (_, lower_is_better) in enumerate(tracks):
        campaign.begin(index, Plan({}, {}, lower_is_better=lower_is_better, descends=False))
    for index, needs in campaign.requests():
        arms = tracks[index][0]
        campaign.answer(index, [Scores(arms[need.role][: len(need.seeds)].tolist()) for need in needs])
    return [outcome for outcome in campaign.outcomes() if outcome]


def document_of(track: str, arms: Arms, lower_is_better: bool, outcome: Outcome, design: Design) -> Document:
    """Return as much of a verdict's document as an answer over tracks reads."""
    document = Document(idea="idea", practical_verdict=outcome.verdict)
    report, first = document.bench_report, outcome.looks[0]
    report.track, report.metric_direction = track, DIRECTIONS[lower_is_better]
    report.bench_version = BENCH_VERSIONS[design.protocol]
    report.comparison.looks = [
        LookReport(n_seeds=len(first.seeds), n_baseline=len(first.seeds_of("baseline")))
    ]
    for role in ROLES:
        report.scores(role).per_seed = arms[role][: len(outcome.shown.seeds_of(role))].tolist()
    return document


def family_study(family: TaskFamily, protocol: str, sweeps: int) -> Counter[str]:
    """Count what answers over tracks say, beside an interval that takes the verdicts as independent."""
    counts: Counter[str] = Counter()
    design = Design(Options(protocol=protocol).design().protocol, tune_seeds=0)
    for number in range(sweeps):
        generator = np.random.default_rng(number)
        gains = family.gain + family.spread * generator.standard_normal(family.tracks)
        shared, tracks = {role: family.noise(generator, SEEDS) for role in ROLES}, []
        for index, gain in enumerate(gains):
            unit, lower = 10.0 ** (index - 2), index % 2 == 0
            arms = {}
            for role, change in zip(ROLES, (0, -gain if lower else gain), strict=True):
                own = family.noise(generator, SEEDS)
                noise = math.sqrt(family.sharing) * shared[role] + math.sqrt(1 - family.sharing) * own
                arms[role] = unit * (100 + change + (-1 if lower else 1) * 5 * math.sqrt(0.5) * noise)
            tracks.append((arms, lower))
        documents = [
            document_of(f"track {index}", *track, outcome, design)
            for index, (track, outcome) in enumerate(zip(tracks, judged(tracks, design), strict=True))
        ]
        answer = pooled(documents)
        counts["these"] += within(float(gains.mean()), answer.ci95)
        counts["like"] += within(family.gain, answer.ci95_like_tasks)
        counts["naive"] += within(float(gains.mean()), _naive_interval(documents))
        counts["claims"] += answer.verdict in ("helps", "harms")
        counts["claims more"] += answer.covers == LIKE_TASKS
    return counts


def _naive_interval(documents: Sequence[Document]) -> tuple[float, float]:
    gains, variances = [], []
    for report in (document.bench_report for document in documents):
        baseline, idea = (np.array(report.scores(role).per_seed, dtype=float) for role in ROLES)
        percent = (-100 if report.lower_is_better else 100) / baseline.mean()
        gains.append((idea.mean() - baseline.mean()) * percent)
        spread = idea.var(ddof=1) if idea.size > 1 else baseline.var(ddof=1)
        variances.append((baseline.var(ddof=1) / baseline.size + spread / idea.size) * percent**2)
    return stats.norm.interval(0.95, np.mean(gains), math.sqrt(sum(variances)) / len(gains))


def metric_study(gain: float, protocol: str, sweeps: int, metrics: int = 3) -> Counter[str]:
    """Count what is said of further metrics that do not change, and whose noise is mostly the score's own."""
    counts: Counter[str] = Counter()
    design = Design(Options(protocol=protocol).design().protocol, tune_seeds=0)
    for number in range(sweeps):
        generator = np.random.default_rng(number)
        noise = {role: math.sqrt(0.5) * generator.standard_normal(SEEDS) for role in ROLES}
        [outcome] = judged(
            [({"baseline": 10 + noise["baseline"], "idea": 10 - gain + noise["idea"]}, True)], design
        )
        runs = {
            role: [
                {
                    "status": "ok",
                    "metrics": [
                        {"name": str(m), "value": luck + 0.3 * generator.normal()} for m in range(metrics)
                    ],
                }
                for luck in noise[role][: len(outcome.shown.seeds_of(role))]
            ]
            for role in ROLES
        }
        found = further_metrics(runs, design.rules, outcome.shown.weight)
        counts["covered"] += within(0, found[0].ci95)
        counts["shifted"] += any(metric.shift != "not shown" for metric in found)
    return counts


def rows(protocol: str, sweeps: int, only: str = "") -> Iterator[Sequence[str]]:
    """Yield the rows of three tables, each after its headings."""

    def shares(counts: Counter[str], *keys: str) -> list[str]:
        return [f"{counts[key] / sweeps:.1%}" for key in keys]

    yield "Stack", "A wrong claim", "All told apart", "Covered", "Add up", "Interact", "Runs"
    for name in (name for name in STACKS if only in f"stack {name}"):
        counts = stack_study(STACKS[name], protocol, sweeps)
        counts["covered"] /= 3  # type: ignore[assignment]
        yield (
            name,
            *shares(counts, "wrong", "told apart", "covered", "yes", "no"),
            f"{counts['runs'] / sweeps:.0f}",
        )
    yield "Tracks", "Covered: these", "Covered: like them", "Naive", "A claim", "For tasks like them"
    for name in (name for name in FAMILIES if only in f"tracks {name}"):
        counts = family_study(FAMILIES[name], protocol, sweeps)
        yield name, *shares(counts, "these", "like", "naive", "claims", "claims more")
    yield "Gain in the deciding metric", "Covered", "A false shift"
    for gain in (0, 0.5, 1, 2) if only in "metrics" else ():
        yield f"{gain:g}", *shares(metric_study(gain, protocol, sweeps), "covered", "shifted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=400, help="the sweeps of each study")
    parser.add_argument("--protocol", default="default")
    parser.add_argument("--only", default="", help="run the studies with this in their name")
    arguments = parser.parse_args()
    for row in rows(arguments.protocol, arguments.sweeps, arguments.only):
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
