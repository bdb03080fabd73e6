"""Holds the work that waits for a slot. Runs are cut into packs as late as possible, to fill them."""

import heapq
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from raybench.jobs import Job, Measure, RunSpec, Train


class PackSize(NamedTuple):
    """How many runs a pack may hold."""

    fewest: int
    """Below this, sharing the runs among idle workers gains nothing."""
    most: int


@dataclass
class _Batch:
    """Runs that may share packs."""

    key: Hashable
    job: Train | Measure
    size: Callable[[], PackSize]
    runs: list[RunSpec] = field(default_factory=list)


class JobQueue:
    """Gives out the job with the lowest priority number first. Finishing ideas in order keeps them warm."""

    def __init__(self, wanted: Callable[[Train | Measure, RunSpec], bool]) -> None:
        self._wanted = wanted
        self._heap: list[tuple[int, int, Job | _Batch]] = []
        self._batches: dict[Hashable, _Batch] = {}
        self._order = count()

    def __len__(self) -> int:
        """Return about how many jobs it holds."""
        extra = sum(math.ceil(len(batch.runs) / batch.size().most) - 1 for batch in self._batches.values())
        return len(self._heap) + extra

    def add_job(self, priority: int, job: Job | _Batch) -> None:
        heapq.heappush(self._heap, (priority, next(self._order), job))

    def add_runs(
        self,
        priority: int,
        key: Hashable,
        job: Train | Measure,
        size: Callable[[], PackSize],
        runs: Iterable[RunSpec],
    ) -> None:
        """Queue runs. Those of one `key` may share a pack, which is `job` with its runs filled in."""
        if key not in self._batches:
            self._batches[key] = _Batch(key, job, size)
            self.add_job(priority, self._batches[key])
        self._batches[key].runs.extend(runs)

    def take(self, slots: int) -> Job | None:
        """Return the next job, less any runs that are no longer wanted."""
        while self._heap:
            entry = priority, _, item = heapq.heappop(self._heap)
            if isinstance(item, _Batch) and item.size().most == 1 and len(item.runs) > 1:
                # The rest stay together, since this run may show that they are quick enough to pack.
                heapq.heappush(self._heap, entry)
                item = replace(item.job, runs=(item.runs.pop(0),))
            if isinstance(item, _Batch):
                del self._batches[item.key]
                # A smaller pack costs another process, so the slots are shared with all else that waits.
                for pack in _cut(item, math.ceil(slots / (len(self._heap) + 1))):
                    self.add_job(priority, pack)
            elif not isinstance(item, Train | Measure):
                return item
            elif runs := tuple(spec for spec in item.runs if self._wanted(item, spec)):
                return replace(item, runs=runs)
        return None


def _cut(batch: _Batch, slots: int) -> list[Train | Measure]:
    """Return packs of even size, enough of them to keep `slots` workers equally busy."""
    runs, size = sorted(batch.runs, key=_similarity), batch.size()
    needed = math.ceil(len(runs) / size.most)
    packs = max(needed, min(math.ceil(needed / slots) * slots, len(runs) // size.fewest))
    ends = [len(runs) * position // packs for position in range(packs + 1)]
    return [replace(batch.job, runs=tuple(runs[ends[i] : ends[i + 1]])) for i in range(packs)]


def _similarity(spec: RunSpec) -> tuple[str, int]:
    """Runs that differ only in floats share a recording in lanes, and those of one seed share their data."""
    return repr([item for item in sorted(spec.config.items()) if not isinstance(item[1], float)]), spec.seed
