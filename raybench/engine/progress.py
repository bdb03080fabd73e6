"""Counts how far a sweep has come, and estimates how much is left."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from raybench.analysis.fields import json_value
from raybench.engine.demand import Demand
from raybench.jobs import CheckpointNews, Progress, RunEvent, RunResult, RunSpec, Train
from raybench.protocol.design import Design
from raybench.protocol.needs import Need
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import opening_configs
from raybench.report.progress import Status

log = logging.getLogger(__name__)

TYPICAL_SEEDS = {True: 24, False: 3}
"""A paired and an unpaired comparison take about this many of the idea's runs, with an effect or without."""
LOG_SECONDS = 30
"""A run's progress is logged at most this often."""
MOST_SHOWN, CURVE_POINTS = 64, 24


@dataclass
class _Running:
    """A run in training, with a thinned curve of its score, or else of the first metric that it reports."""

    job: Train
    spec: RunSpec
    latest: Progress | None = None
    metric: str | None = None
    curve: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)
    """The validation scores of a run of the reference loop, by step."""
    reports: int = 0
    stride: int = 1
    next_log: float = 0.0
    checkpoint: int | None = None
    """The step of its latest checkpoint."""

    def add(self, progress: Progress) -> None:
        if "val_metric" in progress.metrics and not self.job.arm.trainer:
            self.validation[progress.step] = progress.metrics["val_metric"]
            return
        self.latest = progress
        named = (name for name in (self.job.track.metric_name, *progress.metrics) if name in progress.metrics)
        self.metric = self.metric or next(named, None)
        if self.metric in progress.metrics:
            self.curve += [progress.metrics[self.metric]] * (self.reports % self.stride == 0)
            self.reports += 1
        if len(self.curve) > CURVE_POINTS:
            self.curve, self.stride = self.curve[::2], 2 * self.stride
        if time.monotonic() >= self.next_log:
            self.next_log = time.monotonic() + LOG_SECONDS
            log.info(
                "Run %.8s of %s is at step %d: %s",
                self.spec.run_id,
                self.job.arm.name,
                progress.step,
                progress.metrics,
            )

    def as_json(self) -> dict[str, Any]:
        latest = self.latest or Progress("", 0, None, {})
        facts = {
            "run_id": self.spec.run_id,
            "arm": self.job.arm.name,
            "phase": self.job.phase,
            "seed": self.spec.seed,
        }
        progress = {"step": latest.step, "steps": latest.steps, "metrics": latest.metrics}
        scores = list(self.validation.values())
        thinned = scores[:: -1 - len(scores) // CURVE_POINTS][::-1]
        curves = {"metric": self.metric, "curve": self.curve, "validation": thinned}
        return json_value(
            {**facts, "config": self.spec.config, **progress, **curves, "checkpoint": self.checkpoint}
        )


class ProgressTracker:
    """Hears of each request and each run, and gives the sweep's `Status`."""

    def __init__(
        self,
        plans: Mapping[int, Plan],
        design: Design,
        demand: Demand,
        size: int,
        is_open: Callable[[int], bool],
    ) -> None:
        self.notes: list[str] = []
        """Warnings for the user. Whoever shows them removes them."""
        self._demand = demand
        self._size = size
        self._is_open = is_open
        self._tune_seeds = design.opening_seeds
        self._seeds = min(design.looks()[-1].seeds, design.seeds or TYPICAL_SEEDS[design.rules.paired])
        self._tuning_left = {
            index: self._tune_seeds * len(opening_configs(plan.idea, design, design.budget))
            for index, plan in plans.items()
        }
        self._seeds_asked = dict.fromkeys(plans, 0)
        self._trained = 0
        self._first_results: tuple[float, int] | None = None
        self._running: dict[str, _Running] = {}
        self._problems: set[str] = set()

    def note(self, text: str) -> None:
        log.warning("%s", text)
        self.notes.append(text)

    def asked(self, index: int, needs: list[Need]) -> None:
        for need in needs:
            if need.phase == "confirm":
                self._seeds_asked[index] = len(need.seeds)
            elif need.role == "idea":
                self._tuning_left[index] = max(0, self._tuning_left[index] - self._tune_seeds)

    def heard(self, job: Train, events: Sequence[RunEvent]) -> None:
        now = time.monotonic()
        for event in events:
            if isinstance(event, RunResult):
                self._trained += 1
                self._running.pop(event.run_id, None)
                continue
            if event.run_id not in self._running:
                self._running[event.run_id] = _Running(
                    job, next(s for s in job.runs if s.run_id == event.run_id)
                )
            if isinstance(event, Progress):
                self._running[event.run_id].add(event)
            elif isinstance(event, CheckpointNews):
                self._checkpoint_news(job, event)
        # The pace is taken from the first results on, since start-up does not recur.
        if self._trained and not self._first_results:
            self._first_results = now, self._trained

    def _checkpoint_news(self, job: Train, news: CheckpointNews) -> None:
        if news.kind != "problem":
            self._running[news.run_id].checkpoint = news.step
            log.info("Run %.8s of %s was %s at step %d", news.run_id, job.arm.name, news.kind, news.step)
        elif (text := f"{job.arm.name} {news.message}.") not in self._problems:
            self._problems.add(text)
            self.note(text)

    def ended(self, job: Train) -> None:
        for spec in job.runs:
            self._running.pop(spec.run_id, None)

    def running(self) -> list[dict[str, Any]]:
        """Describe each run that has reported and not yet ended, for `raybench status`."""
        return [run.as_json() for run in islice(self._running.values(), MOST_SHOWN)]

    def status(self) -> Status:
        still_open = list(filter(self._is_open, self._tuning_left))
        ahead = [max(0, self._seeds - self._seeds_asked[index]) for index in still_open]
        # The baseline's runs are shared, so they count once.
        remaining = len(self._demand) + sum(ahead) + max(ahead, default=0)
        remaining += sum(self._tuning_left[index] for index in still_open)
        seconds_left = None
        if self._first_results and self._trained > self._first_results[1]:
            since, uncounted = self._first_results
            seconds_left = remaining * (time.monotonic() - since) / (self._trained - uncounted)
        cached = max(0, len(self._demand.cached) - self._trained)
        return Status(
            self._trained, cached, remaining, self._size - len(still_open), self._size, seconds_left
        )
