"""Handing work to the workers: each run once, in packs of a good size, a few jobs ahead of the slots."""

from collections.abc import Callable, Hashable, Sequence

from raybench.engine.queue import Backlog, PackSize
from raybench.execution.workers import Finished, Workers
from raybench.jobs import REFERENCE, Checked, Job, Measure, RunSpec, Train
from raybench.protocol.comparison import Comparison
from raybench.protocol.needs import Need

JOBS_AHEAD = 2
"""For each slot. More would keep no worker busier, and would fix the packs before they are full."""
PACK_SECONDS = 2.0
"""A pack of the reference loop aims at this: long enough to pay for a trial, and little to lose."""
UNTIMED_SECONDS = 0.5
LARGEST_REFERENCE_PACK = 64
FEWEST_LANES = 8
SHARED = -1
"""The rank of work that every idea waits for."""


class Scheduler:
    def __init__(self, workers: Workers, wanted: Callable[[str], bool], *, keep_weights: bool) -> None:
        self._workers = workers
        self._wanted = wanted
        self._keep_weights = keep_weights
        self._backlog = Backlog(self._still_wanted)
        self._ordered: set[str] = set()
        """Runs that are in the backlog or with a worker."""
        self._outstanding = 0

    def add_job(self, rank: int, job: Job) -> None:
        self._backlog.add_job(rank, job)

    def add_runs(
        self, rank: int, comparison: Comparison, need: Need, specs: Sequence[RunSpec], checked: Checked
    ) -> None:
        if not (new := [spec for spec in specs if spec.run_id not in self._ordered]):
            return
        self._ordered.update(spec.run_id for spec in new)
        track, arm, kernel = comparison.track, comparison.arm(need.role), comparison.kernel
        job = Train(
            track,
            comparison.platform.device,
            arm,
            kernel,
            need.phase,
            score_test=comparison.split(need.phase) == "test",
            runs=(),
            keep_weights=self._keep_weights and need.phase == "confirm",
        )
        lanes = PackSize(min(FEWEST_LANES, checked.lanes), checked.lanes)
        key = (track.name, arm.name, kernel, need.phase)
        rank = SHARED if need.role == "baseline" else rank
        self._backlog.add_runs(
            rank, key, job, _reference_pack(checked) if kernel == REFERENCE else lanes, new
        )

    def add_replays(self, rank: int, key: Hashable, job: Measure, checked: Checked) -> None:
        self._backlog.add_runs(rank, key, job, _reference_pack(checked), job.runs)

    def retry_singly(self, job: Train) -> None:
        for spec in job.runs:
            self._ordered.add(spec.run_id)
            self._backlog.add_runs(SHARED, spec.run_id, job, PackSize(1, 1), [spec])

    @property
    def busy(self) -> bool:
        return self._outstanding > 0

    def submit(self) -> None:
        if not len(self._backlog):
            return
        slots = self._workers.slots
        while self._outstanding < JOBS_AHEAD * slots and (job := self._backlog.take(slots)):
            self._workers.submit(job)
            self._outstanding += 1
        self._workers.expect(len(self._backlog))

    def wait(self, seconds: float) -> list[Finished]:
        finished = self._workers.wait(seconds)
        for done in finished:
            self._release(done.job)
        return finished

    def drop_unwanted(self) -> None:
        def unwanted(job: Job) -> bool:
            return isinstance(job, Train) and not any(self._wanted(spec.run_id) for spec in job.runs)

        for job in self._workers.cancel(unwanted):
            self._release(job)

    def _release(self, job: Job) -> None:
        self._outstanding -= 1
        if isinstance(job, Train):
            self._ordered.difference_update(spec.run_id for spec in job.runs)

    def _still_wanted(self, job: Train | Measure, spec: RunSpec) -> bool:
        if isinstance(job, Measure) or self._wanted(spec.run_id):
            return True
        self._ordered.discard(spec.run_id)
        return False


def _reference_pack(checked: Checked) -> PackSize:
    runs = PACK_SECONDS / (checked.seconds or UNTIMED_SECONDS)
    most = min(max(1, round(runs)), LARGEST_REFERENCE_PACK)
    return PackSize(max(1, most // 8), most)
