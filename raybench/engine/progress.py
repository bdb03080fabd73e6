"""Counts how far a sweep has come, and estimates how much is left."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from raybench.engine.demand import Demand
from raybench.jobs import Progress, RunEvent, Train
from raybench.protocol.design import Design
from raybench.protocol.needs import Need
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import opening_configs
from raybench.report.progress import Status

log = logging.getLogger(__name__)

TYPICAL_SEEDS = 24
"""A sequential comparison takes this many on average, with an effect or without one."""
LOG_SECONDS = 30
"""A run's progress is logged at most this often."""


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
        self._tune_seeds = design.tune_seeds
        self._seeds = min(design.looks()[-1].seeds, design.seeds or TYPICAL_SEEDS)
        self._tuning_left = {
            index: design.tune_seeds * len(opening_configs(plan.idea, design, design.budget))
            for index, plan in plans.items()
        }
        self._seeds_asked = dict.fromkeys(plans, 0)
        self._trained = 0
        self._first_results: tuple[float, int] | None = None
        self._next_log: dict[str, float] = {}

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
            if not isinstance(event, Progress):
                self._trained += 1
                self._next_log.pop(event.run_id, None)
            elif now >= self._next_log.get(event.run_id, 0):
                self._next_log[event.run_id] = now + LOG_SECONDS
                step = f"{event.step} of {event.steps}" if event.steps else event.step
                log.info("Run %.8s of %s is at step %s: %s", event.run_id, job.arm.name, step, event.metrics)
        # The pace is taken from the first results on, since start-up does not recur.
        if self._trained and not self._first_results:
            self._first_results = now, self._trained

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
