"""Hands work to the executor: each run once, in packs of a good size, a few jobs ahead of the slots."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from raybench.engine.budget import Budget
from raybench.engine.queue import JobQueue, PackSize
from raybench.execution.executor import Executor, Update
from raybench.jobs import (
    REFERENCE,
    Checked,
    Failure,
    Job,
    KeptWeights,
    Measure,
    RunResult,
    RunSpec,
    TrackJob,
    Train,
    job_label,
)
from raybench.protocol.comparison import Comparison
from raybench.protocol.needs import Need

log = logging.getLogger(__name__)

JOBS_AHEAD = 2
"""This many jobs are submitted for each slot. More would fix the packs before they are full."""
PACK_SECONDS = 2.0
"""A pack of the reference loop aims at this time, which pays for a trial and still spreads the load."""
LARGEST_REFERENCE_PACK = 64
FEWEST_LANES = 8
SHARED = -1
"""The priority of work that every idea waits for."""
ONE_RUN = PackSize(1, 1)


class Scheduler:
    """Packs and submits the runs that are wanted, and queues again what a job leaves unfinished."""

    def __init__(
        self,
        executor: Executor,
        wanted: Callable[[str], bool],
        *,
        keep_weights: KeptWeights,
        trial_for_each_run: bool,
    ) -> None:
        self._executor = executor
        self._wanted = wanted
        self._keep_weights = keep_weights
        self._trial_for_each_run = trial_for_each_run
        self._began = time.time()
        self._queue = JobQueue(self._still_wanted)
        self._ordered: set[str] = set()
        """The runs that are in the queue or with the executor."""
        self._seconds: dict[tuple[str, str], float] = {}
        """The longest run so far of each track and arm, in the reference loop."""
        self._probes: dict[str, dict[str, Measure]] = {}
        """For each run that is yet to be trained, the probes that wait for it, by the name of their idea."""
        self._outstanding = 0
        self.budget: Budget | None = None
        """If there is one, it counts each run as it is submitted, and so no job waits in the executor."""

    def add_job(self, priority: int, job: Job) -> None:
        self._queue.add_job(priority, job)

    def add_runs(
        self, priority: int, comparison: Comparison, need: Need, specs: Sequence[RunSpec], checked: Checked
    ) -> None:
        if not (new := [spec for spec in specs if spec.run_id not in self._ordered]):
            return
        self._ordered.update(spec.run_id for spec in new)
        job = Train(
            comparison.track,
            comparison.platform.device,
            comparison.arm(need.role),
            comparison.kernel,
            need.phase,
            score_test=comparison.split(need.phase) == "test",
            runs=(),
            keep_weights=need.phase == "confirm" and self._keep_weights,
        )
        key = (job.track.name, job.arm.name, job.kernel, job.phase)
        priority = SHARED if need.role == "baseline" else priority
        self._queue.add_runs(priority, key, job, partial(self._pack_size, job, checked), new)

    def offer_probes(self, job: Measure) -> None:
        """Have these runs probed as their training ends. That is done for those that are trained alone."""
        for spec in job.runs:
            self._probes.setdefault(spec.run_id, {})[job.probes_of.name] = replace(job, runs=(spec,))

    def _with_probes(self, job: Train) -> Train:
        # A probe may be what ended the first attempt.
        is_alone = len(job.runs) == 1 and job.kernel == REFERENCE and not job.after_failure
        return replace(job, probes=tuple(self._probes.get(job.runs[0].run_id, {}).values()) * is_alone)

    def add_replays(self, priority: int, key: Hashable, job: Measure, checked: Checked) -> None:
        self._queue.add_runs(priority, key, job, partial(self._pack_size, job, checked), job.runs)

    @property
    def busy(self) -> bool:
        return self._outstanding > 0

    def submit(self) -> None:
        if not len(self._queue):
            return
        slots = self._executor.slots
        ahead = 1 if self.budget else JOBS_AHEAD
        while self._outstanding < ahead * slots and (job := self._queue.take(slots)):
            if self.budget and isinstance(job, Train | Measure):
                if not self.budget.start(job):
                    self._ordered.difference_update(spec.run_id for spec in job.runs)
                    continue
                job = replace(job, counted=self.budget.is_limited)
            job = self._with_probes(job) if isinstance(job, Train) else job
            log.debug("Submitting %s", job_label(job))
            self._executor.submit(replace(job, sweep_began=self._began) if isinstance(job, TrackJob) else job)
            self._outstanding += 1
        self._executor.expect(len(self._queue))

    def affords(self, job: Train) -> bool:
        return self.budget is None or self.budget.covers(self.budget.cost_of(job))

    def wait(self, seconds: float) -> list[Update]:
        updates = self._executor.wait(seconds)
        self._outstanding -= sum(update.result is not None for update in updates)
        return updates

    def finished(self, job: Train, runs: Sequence[RunResult]) -> None:
        """Take note of runs that have been stored."""
        self._ordered.difference_update(run.run_id for run in runs)
        if job.kernel == REFERENCE:
            key = job.track.name, job.arm.name
            self._seconds[key] = max(self._seconds.get(key, 0.0), *(run.seconds for run in runs))

    def requeue_unfinished(self, job: Train) -> None:
        """Queue again the runs that a pack did not finish. Those that are not wanted by then are dropped."""
        if runs := tuple(spec for spec in job.runs if spec.run_id in self._ordered):
            self._queue.add_job(SHARED, replace(job, runs=runs))

    def retry_alone(self, job: Train, spec: RunSpec, failure: Failure) -> None:
        """Give the run that failed a second attempt, in a new process, and queue the rest of its pack."""
        self._queue.add_job(SHARED, replace(job, runs=(spec,), after_failure=failure))
        self.requeue_unfinished(replace(job, runs=tuple(other for other in job.runs if other != spec)))

    def cancel_unwanted(self) -> None:
        self._executor.cancel(
            lambda job: isinstance(job, Train) and not any(self._wanted(spec.run_id) for spec in job.runs)
        )

    def cancel_training(self) -> None:
        self._executor.cancel(lambda job: isinstance(job, Train | Measure))

    def _still_wanted(self, job: Train | Measure, spec: RunSpec) -> bool:
        if isinstance(job, Measure) or self._wanted(spec.run_id):
            return True
        self._ordered.discard(spec.run_id)
        return False

    def _pack_size(self, job: Train | Measure, checked: Checked) -> PackSize:
        if job.arm.is_script or (isinstance(job, Train) and job.phase == "tune" and self._trial_for_each_run):
            return ONE_RUN
        if isinstance(job, Train) and job.kernel != REFERENCE:
            # A GPU computes every lane of a pack, whether or not it holds a run.
            fewest = checked.lanes if job.device == "cuda" else min(FEWEST_LANES, checked.lanes)
            return PackSize(fewest, checked.lanes)
        # A pack that fails would leave runs that were counted but never started.
        if self.budget or not (seconds := self._seconds.get((job.track.name, job.arm.name), checked.seconds)):
            return ONE_RUN
        most = min(max(1, round(PACK_SECONDS / seconds)), LARGEST_REFERENCE_PACK)
        return PackSize(max(1, most // 8), most)
