"""A sweep's hard limits on runs and device hours, and what it has spent of them, which the lake keeps."""

import math
import time
from dataclasses import dataclass, replace

import polars as pl

from raybench import ids
from raybench.analysis.document import BudgetReport
from raybench.engine.replication import replication_id
from raybench.engine.run_times import HOUR, RunTimes
from raybench.engine.store import Store
from raybench.execution.executor import Update
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.inputs.options import Options
from raybench.jobs import Measure, RunResult, Train, Trained
from raybench.protocol.design import Design
from raybench.protocol.grids import natural_size

RECORD_SECONDS = 10.0
"""The hours of runs in training are written this often, so a driver that is killed forgets no more."""


@dataclass(frozen=True)
class Cost:
    """A number of runs, and their device hours as far as those are known."""

    runs: int = 0
    hours: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.runs + other.runs, self.hours + other.hours)

    @classmethod
    def of(cls, runs: int, hours_each: float | None) -> "Cost":
        return cls(runs, runs * (hours_each or 0.0))


class Budget:
    """Counts every run that a sweep starts, together with those of earlier sweeps of the same comparisons."""

    def __init__(self, planned: Planned, options: Options, store: Store) -> None:
        self.max_runs, self.max_hours = options.max_runs, options.max_hours
        self.asked = self.design = options.design()
        """The design as the user gave it, and as it is once its tuning has been fitted."""
        self.times = RunTimes(self.asked, options.gpus_per_trial or 1.0)
        self._store = store
        tests = (replication_id(e, self.asked) for e in planned if isinstance(e, PlannedComparison))
        self._id = ids.digest(sorted(tests), self.asked.timed)
        rows = store.lake.scan("budgets").filter(budget_id=self._id).sort("written_at").collect()
        latest = rows.group_by("sweep_id").last()
        self._earlier = Cost(int(latest["runs"].sum()), float(latest["hours"].sum()))
        self._ended = Cost()
        self._started: dict[tuple[str, ...], float] = {}
        """When each job in training was started, by the ids of its runs."""
        self._next_record = math.inf
        self.is_limited = bool(self.max_runs or self.max_hours)
        self.applies = self.is_limited or not rows.is_empty()
        """A sweep that once had a budget keeps its tuning and its count, even if it is resumed with none."""
        frozen = rows.filter(pl.col("tuning_is_final"))
        self.frozen = not frozen.is_empty()
        """Whether a look has been made, after which other tuning would be a second try at a claim."""
        if self.frozen:
            self.design = replace(self.asked, budget=frozen["configs"][0], tune_seeds=frozen["tune_seeds"][0])

    @property
    def spent(self) -> Cost:
        running = sum(time.monotonic() - since for since in self._started.values())
        return self._earlier + self._ended + Cost(0, running * self.times.devices / HOUR)

    @property
    def is_overdrawn(self) -> bool:
        """Whether the hours are used up, so that whatever is still training must stop."""
        return self.spent.hours >= (self.max_hours or math.inf)

    def covers(self, cost: Cost) -> bool:
        """Return whether what is left would pay for this."""
        total = self.spent + cost
        within = total.runs <= (self.max_runs or math.inf) and total.hours < (self.max_hours or math.inf)
        return within or not cost.runs

    def cost_of(self, job: Train | Measure) -> Cost:
        phase = job.phase if isinstance(job, Train) else "confirm"
        return Cost.of(len(job.runs), self.times.estimate(job.track.id, job.arm.id, phase))

    def start(self, job: Train | Measure) -> bool:
        """Count a job's runs in the lake before it starts, or return False if it must not start."""
        if not self.covers(self.cost_of(job)):
            return False
        self._ended += Cost(len(job.runs))
        self._started[_key(job)] = time.monotonic()
        self.record()
        return True

    def heard(self, update: Update) -> None:
        """Charge a job that has ended: all the time that it took, but for starting up if it only trained."""
        job = update.job
        if not isinstance(job, Train | Measure):
            return
        for run in update.events:
            if isinstance(job, Train) and isinstance(run, RunResult) and run.status == "ok":
                self.times.add(job.track.id, job.arm.id, job.phase, run.run_id, run.seconds)
        if update.result:
            seconds = time.monotonic() - self._started.pop(_key(job))
            timed = [self._store.seconds.get(spec.run_id) for spec in job.runs]
            if isinstance(job, Train) and not job.probes and update.result == Trained() and None not in timed:
                # The time of a resumed run includes its earlier attempts, which have been charged.
                seconds = min(seconds, sum(filter(None, timed)))
            self._ended += Cost(0, seconds * self.times.devices / HOUR)
            if isinstance(job, Train) and self.is_overdrawn and not self.cost_of(job).hours:
                # It was stopped before any run had ended, and a whole one takes at least this long.
                self.times.add(job.track.id, job.arm.id, job.phase, job.runs[0].run_id, seconds)
            self.record()

    def freeze(self) -> None:
        """Keep the present tuning for every later sweep of these comparisons."""
        if not self.frozen:
            self.frozen = True
            self.record()

    def record(self, *, if_due: bool = False) -> None:
        if if_due and time.monotonic() < self._next_record:
            return
        self._next_record = time.monotonic() + RECORD_SECONDS if self._started else math.inf
        spent = self.spent
        row = {
            "budget_id": self._id,
            "runs": spent.runs - self._earlier.runs,
            "hours": spent.hours - self._earlier.hours,
            "configs": self.design.budget,
            "tune_seeds": self.design.tune_seeds,
            "tuning_is_final": self.frozen,
        }
        self._store.append("budgets", [row])

    def report(self, planned: Planned) -> BudgetReport:
        report = BudgetReport(max_runs=self.max_runs, max_hours=self.max_hours, **vars(self.spent))
        if is_reduced(self.design, self.asked, planned):
            report.configs, report.tune_seeds = self.design.budget, self.design.tune_seeds
        return report


def _key(job: Train | Measure) -> tuple[str, ...]:
    prober = (job.probes_of.name,) if isinstance(job, Measure) else ()
    return (*prober, *(spec.run_id for spec in job.runs))


def largest_search(planned: Planned, design: Design) -> int:
    """Return the most configs that any arm's search starts with."""
    plans = (entry.plan for entry in planned if isinstance(entry, PlannedComparison))
    size = max((natural_size(space) for plan in plans for space in (plan.baseline, plan.idea)), default=1)
    return min(size, design.budget or size)


def is_reduced(design: Design, asked: Design, planned: Planned) -> bool:
    """Return whether a fitted design tunes on fewer seeds, or leaves out some of a grid."""
    return design.tune_seeds < asked.tune_seeds or largest_search(planned, design) < largest_search(
        planned, asked
    )
