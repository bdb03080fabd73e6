"""Sweeps of made-up scores, through the real protocol, a real lake and the real analysis."""

import itertools
import math
import zlib
from dataclasses import dataclass, field

import numpy as np

from raybench.analysis.document import verdict_row
from raybench.analysis.verdicts import SweepContext, judge
from raybench.plugins.description import Arm, Code, IdeaDescription, Source, TrackDescription
from raybench.plugins.space import Grid, canonical
from raybench.protocol.campaign import Campaign
from raybench.protocol.comparison import Comparison, Platform
from raybench.protocol.design import Design
from raybench.protocol.needs import Scores
from raybench.protocol.plan import Grids, make_plan

EIGHT_SEEDS = Design(seeds=8)
_SWEEPS = itertools.count()


def noise(*key, size=None):
    return np.random.default_rng(zlib.crc32(repr(key).encode())).normal(size=size)


@dataclass
class Idea:
    """An arm whose loss is lowest at a step size of 0.01, and `gain` lower than the baseline's there."""

    name: str = "idea"
    gain: float = 1.0
    scatter: float = 0.05
    space: dict = field(default_factory=dict)
    penalty: object = lambda config: 0.0
    step_scale: float = 1.0
    diverges: tuple = ()
    raises: object = lambda config: None
    """The error that a config meets while tuning, after its first seed has been stored."""
    hooks: tuple = ("loss",)
    files: dict = field(default_factory=dict)
    facts: dict = field(default_factory=dict)
    """Columns of its runs that differ from the baseline's."""
    probes: dict = field(default_factory=dict)
    """For each prediction, a function of the role, the seed and the run."""

    def arm(self):
        if self.name == "baseline":
            return Arm("baseline")
        code = Code(Source(f"{self.name}.py", ""), "Idea", {}, ".", self.files)
        space = {knob: Grid(values) for knob, values in self.space.items()}
        part = IdeaDescription(
            self.name,
            "An idea.",
            code,
            self.name,
            self.name,
            "toy",
            space,
            self.hooks,
            (),
            tuple(self.probes),
        )
        return Arm(self.name, (part,))

    def run(self, config, seed, sign):
        step = config.get("lr", 0.01) * self.step_scale
        loss = 10 + noise(seed) + math.log(step / 0.01) ** 2 + self.penalty(config) - self.gain
        loss += self.scatter * noise(self.name, seed)
        failed = seed in self.diverges
        return {
            "status": "diverged" if failed else "ok",
            "val_metric": None if failed else sign * (loss + 0.5),
            "test_metric": None if failed else sign * loss,
            "test_blocks": None if failed else list(sign * (loss + 2 * noise(self.name, size=20))),
            "update_norm": None if failed else step,
            "steps": 3 if failed else 100,
            "examples": 3200,
            "trained_examples": self.facts.get("examples", 3200),
            "backward_passes": 100,
            "parameters": 50,
            "seconds": 0.5,
            "model": "Sequential",
            "model_shape": "5x10",
            "read_validation": False,
            "reads_other_rows": False,
            "engine": "reference",
            "kernel": "reference",
            "device": "cpu",
            **self.facts,
        }


def plain_baseline(**changes):
    return Idea("baseline", gain=0.0, scatter=0.0, **changes)


def sweep(
    lake,
    *ideas,
    baseline=None,
    design=EIGHT_SEEDS,
    rates=(0.003, 0.01, 0.03),
    sampling="fresh",
    lower_is_better=True,
    yardsticks=(30.0, 20.0),
    allow=(),
    replication=None,
):
    sign, sweep_id = 1 if lower_is_better else -1, f"sweep-{next(_SWEEPS)}"
    code, baseline = Code(Source("toy.py", ""), "Toy", {}, "."), baseline or plain_baseline()
    track = TrackDescription(
        "toy", "", code, "toy", "toy", "mlp", "loss", lower_is_better, sampling, 1, 32, {"lr": Grid(rates)}
    )
    campaign, comparisons, runs = Campaign(design, len(ideas)), [], {}
    for index, idea in enumerate(ideas):
        arms = baseline.arm(), idea.arm()
        platform, v1 = Platform("cpu", "2", 1), design.protocol == "v1"
        comparisons.append(Comparison(track, *arms, platform, "reference", tunes_on_test=v1))
        campaign.begin(index, make_plan(track, *arms, Grids()), replication)

    def scores(index, need):
        comparison, arm = comparisons[index], baseline if need.role == "baseline" else ideas[index]
        rows = []
        for seed in need.seeds:
            [run_id] = comparison.run_ids(need.role, need.phase, need.config, [seed])
            keys = {"run_id": run_id, "arm": arm.name, "phase": need.phase, "seed": seed}
            runs[run_id] = {**keys, "config": canonical(need.config), **arm.run(need.config, seed, sign)}
            rows.append(runs[run_id])
            if need.phase == "tune" and (error := arm.raises(need.config)):
                return Scores([None] * len(need.seeds), error=error)
        columns = (f"{comparison.split(need.phase)}_metric", "update_norm", "test_blocks")
        return Scores(*([row[column] for row in rows] for column in columns))

    for index, needs in campaign.requests():
        campaign.answer(index, [scores(index, need) for need in needs])
    decided = list(zip(comparisons, campaign.outcomes(), strict=True))
    lake.append("runs", runs.values(), sweep_id)
    lake.append("measurements", _measurements(ideas, decided, runs), sweep_id)
    if yardsticks:
        trivial = {"track_id": track.id, "constant": sign * yardsticks[0], "linear": sign * yardsticks[1]}
        lake.append("yardsticks", [{**trivial, "seed": seed} for seed in range(8)], sweep_id)
    context = SweepContext(sweep_id, design, "raybench sweep idea", frozenset(allow))
    documents = list(judge(lake, decided, context))
    lake.append("verdicts", map(verdict_row, documents), sweep_id)
    return [document.as_json() for document in documents]


def _measurements(ideas, decided, runs):
    for idea, (comparison, outcome) in zip(ideas, decided, strict=True):
        for (prediction, probe), role, seed in itertools.product(
            idea.probes.items(), ("baseline", "idea"), outcome.shown.seeds[:8]
        ):
            [run_id] = comparison.run_ids(role, "confirm", getattr(outcome, role).best, [seed])
            if (value := probe(role, seed, runs[run_id])) is not None:
                key = comparison.measurement_id(run_id, prediction.name, outcome.idea.best)
                yield {"measurement_id": key, "run_id": run_id, "status": "ok", "value": value}


def severities(document):
    return {finding["code"]: finding["severity"] for finding in document["findings"]}
