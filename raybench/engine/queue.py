"""Work that is waiting for a slot. Runs are cut into packs as late as possible, so that packs are full."""

import heapq
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from raybench.jobs import Job, Measure, RunSpec, Train


class PackSize(NamedTuple):
    fewest: int
    """Below this, sharing the runs among idle workers gains nothing."""
    most: int


@dataclass
class _Pile:
    key: Hashable
    job: Train | Measure
    size: PackSize
    runs: list[RunSpec] = field(default_factory=list)


class Backlog:
    """The lowest rank goes first. Finishing ideas in order keeps their processes warm."""

    def __init__(self, wanted: Callable[[Train | Measure, RunSpec], bool]) -> None:
        self._wanted = wanted
        self._queue: list[tuple[int, int, Job | _Pile]] = []
        self._piles: dict[Hashable, _Pile] = {}
        self._order = count()

    def __len__(self) -> int:
        """About how many jobs it holds."""
        extra = sum(math.ceil(len(pile.runs) / pile.size.most) - 1 for pile in self._piles.values())
        return len(self._queue) + extra

    def add_job(self, rank: int, job: Job | _Pile) -> None:
        heapq.heappush(self._queue, (rank, next(self._order), job))

    def add_runs(
        self, rank: int, key: Hashable, job: Train | Measure, size: PackSize, runs: Iterable[RunSpec]
    ) -> None:
        """Runs of one `key` may share a pack, which is `job` with its runs filled in."""
        if key not in self._piles:
            self._piles[key] = _Pile(key, job, size)
            self.add_job(rank, self._piles[key])
        self._piles[key].runs.extend(runs)

    def take(self, slots: int) -> Job | None:
        while self._queue:
            rank, _, item = heapq.heappop(self._queue)
            if isinstance(item, _Pile):
                del self._piles[item.key]
                for pack in _cut(item, math.ceil(slots / (len(self._piles) + 1))):
                    self.add_job(rank, pack)
            elif not isinstance(item, Train | Measure):
                return item
            elif runs := tuple(spec for spec in item.runs if self._wanted(item, spec)):
                return replace(item, runs=runs)
        return None


def _cut(pile: _Pile, slots: int) -> list[Train | Measure]:
    """Packs of even size, enough of them to keep `slots` workers equally busy."""
    runs = sorted(pile.runs, key=_kinship)
    needed = math.ceil(len(runs) / pile.size.most)
    packs = max(needed, min(math.ceil(needed / slots) * slots, len(runs) // pile.size.fewest))
    ends = [len(runs) * position // packs for position in range(packs + 1)]
    return [replace(pile.job, runs=tuple(runs[ends[i] : ends[i + 1]])) for i in range(packs)]


def _kinship(spec: RunSpec) -> tuple[str, int]:
    """Runs that differ only in floats share a recording in lanes, and those of one seed share their data."""
    return repr([item for item in sorted(spec.config.items()) if not isinstance(item[1], float)]), spec.seed
