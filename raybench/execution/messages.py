"""What the driver and the conductor say to each other. A `RaybenchError` ends the sweep.

The conductor also sends the `Platform` of a cluster's nodes.
"""

from dataclasses import dataclass

from raybench.errors import RaybenchError
from raybench.jobs import Job, Result


@dataclass(frozen=True)
class Booking:
    """The driver's first message: which Ray to use, and how much of it."""

    address: str | None
    """The cluster to attach to, "auto" for this machine's, or None to start an embedded Ray."""
    workers: int | None
    gpus_per_trial: float | None


@dataclass(frozen=True)
class Begin:
    """The driver's second. Until it comes, the conductor only imports Ray."""


@dataclass(frozen=True)
class Submit:
    ticket: int
    job: Job
    timeout: float | None
    nursery: str | None
    """The address of the driver's nursery. None on a cluster, where each node has its own."""


@dataclass(frozen=True)
class Expect:
    jobs: int


@dataclass(frozen=True)
class Cancel:
    """Asks to drop those of these jobs that are queued. The answer is a `Cancel` of the ones dropped."""

    tickets: frozenset[int]


@dataclass(frozen=True)
class Capacity:
    slots: int


@dataclass(frozen=True)
class Printed:
    """For the driver's standard error."""

    text: str


@dataclass(frozen=True)
class Done:
    ticket: int
    result: Result | RaybenchError
    node: str
    gpus: tuple[str, ...]
    worker: str
