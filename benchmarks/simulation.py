"""Made-up scores with a known truth, fed to raybench's own protocol.

A score is lower when better: 10, plus the seed's luck (shared by all arms), plus the run's own noise, plus a
penalty for a bad rate, minus the idea's true gain. The noise is scaled so that sd(idea - baseline) is 1.
"""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from raybench import ids, jobs
from raybench.engine.session import Completed, SweepRequest, run_sweep
from raybench.execution.executor import Place, Update
from raybench.inputs.comparisons import PlannedComparison
from raybench.inputs.options import Options
from raybench.lake import Lake
from raybench.plugins.description import BASELINE, Arm, Code, IdeaDescription, Source, TrackDescription
from raybench.plugins.space import Config, Grid, canonical
from raybench.protocol.campaign import Campaign
from raybench.protocol.comparison import Platform
from raybench.protocol.design import Design
from raybench.protocol.needs import Need, Scores
from raybench.protocol.outcome import Outcome
from raybench.protocol.plan import Plan
from raybench.protocol.rules import RULES

BEST_RATE = 0.01
RATES = Grid([0.001, BEST_RATE, 0.1])
PLAN = Plan(baseline={"lr": RATES}, idea={"lr": RATES, "knob": Grid(["a", "b", "c"])})
"""The idea has three times the baseline's configs, and its knob does nothing."""
BLOCKS = 20
MOST_SEEDS = 320
"""A late replication looks at more seeds than any other comparison."""

Noise = Callable[[np.random.Generator, int], np.ndarray]


def gaussian(generator: np.random.Generator, size: int) -> np.ndarray:
    return generator.standard_normal(size)


def skewed(generator: np.random.Generator, size: int) -> np.ndarray:
    """Log-normal, with mean 0 and sd 1."""
    return (generator.lognormal(size=size) - math.exp(0.5)) / math.sqrt(math.e * (math.e - 1))


@dataclass
class Idea:
    name: str
    gain: float = 0.0
    rate_factor: float = 1.0
    """What it multiplies the rate by, and nothing more."""
    parent: "Idea | None" = None
    """The idea it is an edit of, whose luck on each seed it mostly keeps."""


@dataclass
class World:
    number: int
    """Seeds everything."""
    baseline_noise: Noise = gaussian
    idea_noise: Noise = gaussian
    resolution: float = 0.0
    """Scores are rounded to multiples of this, as an accuracy is."""
    divergence: float = 0.0
    test_set_luck: float = 0.0
    """The sd of a config's luck on a fixed test set, which is the same on every seed."""
    curvature: float = 0.0
    """Of the score in log rate. At 0, all rates within a factor of 5 of the best are equally good."""
    noise_by_config: bool = False
    """Otherwise an arm's test noise is the same at every config, and a cross-check is no second hurdle."""
    likeness: float = 0.9
    costs: tuple[float, ...] = ()
    """If given, both arms have a knob, and these are what its values add to the score."""
    trainers: bool = False
    """Whether the arms train by themselves, so that they have no rate and no step size to match."""
    asked: dict[tuple[Any, ...], set[int]] = field(default_factory=dict, repr=False)
    """The seeds that `decide` has asked for, by arm, phase and config."""
    _drawn: dict[tuple[Any, ...], np.ndarray] = field(default_factory=dict, repr=False)
    _baseline: dict[tuple[Any, ...], Scores] = field(default_factory=dict, repr=False)

    @property
    def plan(self) -> Plan:
        plan = replace(PLAN, fixed_test_set=bool(self.test_set_luck), descends=not self.trainers)
        if not self.costs:
            return plan
        space = {} if self.trainers else {"lr": RATES}
        space["choice"] = Grid(f"v{n}" for n in range(len(self.costs)))
        return replace(plan, baseline=space, idea=space)

    def scores(self, idea: Idea | None, split: str, config: Config, seeds: range) -> Scores:
        """`idea` is None for the baseline, whose scores every comparison asks for."""
        if idea:
            return self._scores(idea, split, config, seeds)
        key = (split, *config.items(), seeds)
        if key not in self._baseline:
            self._baseline[key] = self._scores(None, split, config, seeds)
        return self._baseline[key]

    def _scores(self, idea: Idea | None, split: str, config: Config, seeds: range) -> Scores:
        name, cell = idea.name if idea else BASELINE, tuple(sorted(config.items()))
        stream = (split, cell if self.noise_by_config or split == "val" else (), seeds.start)
        rate = config.get("lr", BEST_RATE) * (idea.rate_factor if idea else 1.0)
        miss = abs(math.log(rate / BEST_RATE))
        penalty = self.curvature * miss**2 if self.curvature else 20.0 * (miss > math.log(5))
        if self.costs:
            penalty += self.costs[int(config["choice"].removeprefix("v"))]
        size = len(seeds)
        values = 10 + 3 * self._draw(gaussian, "seed", split, seeds.start)[:size] + penalty
        values = values + self._noise(idea, stream)[:size] * math.sqrt(0.5) - (idea.gain if idea else 0.0)
        blocks: list[Any] = [None] * size
        if self.test_set_luck:
            luck = self._draw(gaussian, "blocks", name, *stream[:2])[:BLOCKS] * self.test_set_luck
            blocks = (values[:, None] + luck * math.sqrt(BLOCKS)).tolist()
            values = np.mean(blocks, axis=1)
        if self.resolution:
            values = np.round(values / self.resolution) * self.resolution
        metrics: list[float | None] = values.tolist()
        if self.divergence:
            dice = self._draw(np.random.Generator.random, "dice", name, *stream)
            metrics = [None if die < self.divergence else m for m, die in zip(metrics, dice, strict=False)]
        return Scores(metrics, [None if metric is None else rate for metric in metrics], blocks)

    def _noise(self, idea: Idea | None, stream: tuple[Any, ...]) -> np.ndarray:
        if idea is None:
            return self._draw(self.baseline_noise, BASELINE, *stream)
        own = self._draw(self.idea_noise, idea.name, *stream)
        if idea.parent is None or stream[0] == "val":
            return own
        key = ("edited", idea.name, *stream)
        if key not in self._drawn:
            kept = self.likeness * self._noise(idea.parent, stream)
            self._drawn[key] = kept + math.sqrt(1 - self.likeness**2) * own
        return self._drawn[key]

    def _draw(self, noise: Noise, *key: Any) -> np.ndarray:
        if key not in self._drawn:
            seed = int.from_bytes(blake2b(repr((self.number, key)).encode(), digest_size=8).digest())
            self._drawn[key] = noise(np.random.default_rng(seed), MOST_SEEDS)
        return self._drawn[key]


def decide(
    world: World, ideas: Sequence[Idea], design: Design, replication: int | None = None
) -> list[Outcome]:
    """One sweep through the protocol alone."""

    def scores(index: int, need: Need) -> Scores:
        split = "test" if need.phase == "confirm" or design.rules.tunes_on_test else "val"
        idea = ideas[index] if need.role == "idea" else None
        world.asked.setdefault((idea and idea.name, need.phase, canonical(need.config)), set()).update(
            need.seeds
        )
        return world.scores(idea, split, need.config, need.seeds)

    return run_campaign(world.plan, design, scores, len(ideas), replication)


def run_campaign(
    plan: Plan,
    design: Design,
    scores: Callable[[int, Need], Scores],
    comparisons: int = 1,
    replication: int | None = None,
) -> list[Outcome]:
    """Answer every need of a campaign with `scores`, a function of the comparison's position and the need."""
    campaign = Campaign(design, comparisons)
    for index in range(comparisons):
        campaign.begin(index, plan, replication)
    for index, needs in campaign.requests():
        campaign.answer(index, [scores(index, need) for need in needs])
    return [outcome for outcome in campaign.outcomes() if outcome]


class Unchecked(Design):
    """The default protocol without its cross-checks, to show what they prevent and what they cost."""

    rules = replace(RULES["default"], cross_checks=False)


class SimulatedExecutor:
    """An `Executor` that makes up its results, and finishes its jobs in a random order."""

    def __init__(self, world: World, ideas: Sequence[Idea], slots: int = 3, order: int = 0) -> None:
        self.world = world
        self.ideas = {idea.name: idea for idea in ideas}
        self.slots = slots
        self.trained: list[str] = []
        self._waiting: list[jobs.Job] = []
        self._cancelled: set[int] = set()
        self._order = np.random.default_rng(order)

    def platform(self) -> Platform:
        return Platform("cpu", "simulated", ids.SEMANTICS_VERSION)

    def notes(self) -> list[str]:
        return []

    def submit(self, job: jobs.Job) -> None:
        self._waiting.append(job)

    def wait(self, timeout: float | None = None) -> list[Update]:
        job = self._waiting.pop(self._order.integers(len(self._waiting)))
        runs, result = ([], jobs.Cancelled()) if id(job) in self._cancelled else self.perform(job)
        self._cancelled.discard(id(job))
        return [Update(job, Place("node", (), "simulated"), runs, result)]

    def cancel(self, unwanted: Callable[[jobs.Job], bool]) -> None:
        self._cancelled.update(id(job) for job in self._waiting if unwanted(job))

    def expect(self, jobs: int) -> None:
        """There is no autoscaler to tell."""

    def close(self) -> None:
        """There is nothing to give back."""

    def perform(self, job: jobs.Job) -> tuple[list[jobs.RunResult], jobs.Result]:
        if isinstance(job, jobs.Check):
            return [], jobs.Checked("ok", kernels=("simulated", jobs.REFERENCE), lanes=32, seconds=0.1)
        if isinstance(job, jobs.Yardsticks):
            return [], jobs.YardstickScores((100.0,) * len(job.seeds), (50.0,) * len(job.seeds))
        assert isinstance(job, jobs.Train)
        self.trained += [spec.run_id for spec in job.runs]
        return [self._run(job, spec) for spec in job.runs], jobs.Trained()

    def _run(self, job: jobs.Train, spec: jobs.RunSpec) -> jobs.RunResult:
        # Every kind of seed starts at a multiple of 10,000.
        seeds = range(spec.seed - spec.seed % 10_000, spec.seed + 1)
        split = "test" if job.score_test else "val"
        scores = self.world.scores(self.ideas.get(job.arm.name), split, spec.config, seeds)
        metric, norm, blocks = (column[-1] for column in scores[:3])
        status = "diverged" if metric is None else "ok"
        test = (metric, blocks) if job.score_test else (None, None)
        return jobs.RunResult(
            spec.run_id, status, metric, *test, 100, 6400, 100, 50, "Model", "", norm, None, False, 0.1
        )


def pairings(world: World, ideas: Sequence[Idea], plan: Plan = PLAN) -> list[PlannedComparison]:
    def described(name: str) -> tuple[str, str, Code, str, str]:
        return name, "", Code(Source(f"{name}.py", ""), name, {}, "."), name, name

    sampling = "fixed" if world.test_set_luck else "fresh"
    track = TrackDescription(*described("simulated"), "model", "score", True, sampling, 1, 64, plan.baseline)
    arms = (
        Arm(i.name, (IdeaDescription(*described(i.name), "simulated", {}, ("loss",), (), ()),)) for i in ideas
    )
    return [PlannedComparison(track, Arm(BASELINE), arm, plan) for arm in arms]


def sweep(executor: SimulatedExecutor, lake: Lake, plan: Plan = PLAN, **options: Any) -> Completed:
    """One sweep through the driver, the lake and the analysis, with only the training made up."""
    planned = pairings(executor.world, list(executor.ideas.values()), plan)
    return run_sweep(
        SweepRequest(list(planned), Options(**options), "simulated"), lake, executor, lambda news: None
    )


def reported_verdicts(world: World, ideas: Sequence[Idea], **options: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        completed = sweep(SimulatedExecutor(world, ideas), Lake(folder), world.plan, **options)
    return [document["practical_verdict"] for document in completed.documents]
