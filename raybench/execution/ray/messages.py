"""The messages between the executor and the Ray driver.

The Ray driver also sends the `Placement` on a cluster's first node, log records, and a `RaybenchError` that
ends the sweep.
"""

from dataclasses import dataclass

from raybench.errors import RaybenchError
from raybench.execution.executor import Place
from raybench.jobs import Job, Result, RunEvent


@dataclass(frozen=True)
class ResourceRequest:
    """The executor's first message, which says which Ray to use and how much of it."""

    address: str | None
    """The cluster to attach to, "auto" for this machine's, or None to start an embedded Ray."""
    workers: int | None
    gpus_per_trial: float | None
    cpus_per_trial: int | None = None
    scripts: bool = False
    """Whether scripts are trained. They may use any GPU, and by default all of a machine's cores."""


@dataclass(frozen=True)
class Begin:
    """The executor's second message. Until it comes, the Ray driver only imports Ray."""


@dataclass(frozen=True)
class Submit:
    """Queues a job."""

    ticket: int
    job: Job
    timeout: float | None
    fork_server: str | None
    """The address of this machine's fork server. It is None on a cluster, where each node has its own."""


@dataclass(frozen=True)
class Expect:
    """Says how many jobs are yet to be submitted."""

    jobs: int


@dataclass(frozen=True)
class Cancel:
    """Stops these jobs, whether they are queued or running."""

    tickets: frozenset[int]


@dataclass(frozen=True)
class UseCallbacks:
    """Hands over the user's Tune callbacks, with what is needed to import them."""

    pickled: bytes
    import_path: list[str]
    cwd: str
    folder: str
    """Where the files that they write for each trial are kept."""


@dataclass(frozen=True)
class FinishCallbacks:
    """Ends the experiment for the callbacks. It is answered with `CallbackStates`."""


@dataclass(frozen=True)
class CallbackStates:
    """Each callback's attributes, pickled one by one."""

    states: list[dict[str, bytes]]


@dataclass(frozen=True)
class UseLoggers:
    """Names the loggers of `--log-to`, and the sweep's folder for their files."""

    names: tuple[str, ...]
    folder: str


@dataclass(frozen=True)
class FinishLoggers:
    """Ends the experiment for the loggers. It is answered with `LogsFinished`."""


@dataclass(frozen=True)
class LogsFinished:
    """Says that the loggers have written all that they were given."""


@dataclass(frozen=True)
class Capacity:
    """Says how many jobs can run at once."""

    slots: int


@dataclass(frozen=True)
class Printed:
    """Text for the user's standard error."""

    text: str


@dataclass(frozen=True)
class JobOutput:
    """An `Update` of the job with this ticket."""

    ticket: int
    place: Place
    events: list[RunEvent]
    result: Result | RaybenchError | None
