"""The interface that every place to run jobs implements."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from raybench.jobs import Job, Result, RunEvent
from raybench.protocol.comparison import Platform

tickets = itertools.count()
"""The source of the numbers by which executors and fork servers refer to this process's jobs."""


class Info(str):
    """A note for the user that, unlike the others, is no warning."""


@dataclass(frozen=True)
class Place:
    """Where a job ran."""

    node: str
    gpus: tuple[str, ...]
    worker: str
    """On Ray this is `tune:<trial id>` or `pool:<actor id>`."""


@dataclass(frozen=True)
class Update:
    """News of one job: what its runs have sent since its last update and, once it has ended, its result."""

    job: Job
    place: Place
    events: Sequence[RunEvent] = ()
    result: Result | None = None


class Executor(Protocol):
    """A place to run jobs. Each job that is submitted gives updates, of which only the last has a result."""

    @property
    def slots(self) -> int:
        """The number of jobs that run at once. It grows when nodes join."""

    def platform(self) -> Platform:
        """Return what the jobs train with. On a cluster this waits for the first node to answer."""

    def notes(self) -> list[str]:
        """Return what the user is told as a sweep begins: where it trains, and any warnings about that."""

    def submit(self, job: Job) -> None:
        """Queue a job. Jobs start in the order in which they were submitted."""

    def expect(self, jobs: int) -> None:
        """Say how many jobs are yet to be submitted, so that an autoscaler can add nodes for them."""

    def wait(self, timeout: float | None = None) -> list[Update]:
        """Return the new updates as soon as there is one, or none after `timeout` or if no job is left."""

    def cancel(self, unwanted: Callable[[Job], bool]) -> None:
        """Stop the matching jobs and all that they started. Those not finished end as `Cancelled`."""

    def close(self) -> None:
        """Stop all jobs, and give back what the executor holds."""


def perform_all(executor: Executor, jobs: Sequence[Job]) -> list[Result]:
    """Run distinct jobs on an executor that has no others, and return their results in the same order."""
    for job in jobs:
        executor.submit(job)
    results: dict[int, Result] = {}
    while len(results) < len(jobs):
        results |= {id(update.job): update.result for update in executor.wait() if update.result}
    return [results[id(job)] for job in jobs]
