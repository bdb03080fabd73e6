"""A job as a Ray worker receives it. The worker imports no torch: it passes the job to a fork server."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from raybench.errors import RaybenchError
from raybench.execution import staging
from raybench.execution.sandbox.client import JobStream
from raybench.jobs import Failure, Job, Result, RunEvent, Train


@dataclass(frozen=True)
class TaskOutput:
    """What a task has sent since it was last read. An error is returned, since raising discards the actor."""

    events: list[RunEvent]
    result: Result | RaybenchError | None


@dataclass(frozen=True)
class Task:
    """A job, with all that a worker needs to have it performed."""

    ticket: int
    job: Job
    fork_server: str
    gpus: tuple[str, ...]
    timeout: float | None
    files: dict[str, ray.ObjectRef] | None
    """The job's data files by hash, or None where the worker shares the sweep's disk."""

    def outputs(self) -> Iterator[TaskOutput]:
        """Perform the job. The last output holds its result."""
        try:
            stream = JobStream(self.fork_server, self.ticket, self._staged(), self.gpus, self.timeout)
            result = None
            while result is None:
                events, result = stream.read()
                if self.files is not None and isinstance(result, Failure) and result.kind == "input":
                    # The plug-in loaded where the sweep began, so the mistake may be this node's.
                    result = replace(result, message=f"On {node_name()}: {result.message}")
                if self.files is not None and result:
                    self._delete_checkpoints()
                yield TaskOutput(events, result)
        except RaybenchError as error:
            yield TaskOutput([], error)

    def _delete_checkpoints(self) -> None:
        """Delete this node's copies. The driver has its own, for a run that is tried again."""
        if isinstance(self.job, Train) and self.job.checkpoints:
            for spec in self.job.runs:
                Path(self.job.checkpoints.folder, spec.run_id).unlink(missing_ok=True)

    def _staged(self) -> Job:
        if self.files is None:
            return self.job
        try:
            return staging.staged_job(
                self.job, self.files, ray.get, Path(self.fork_server).with_name("files")
            )
        except OSError as error:
            raise RaybenchError(
                f"Cannot copy data files to {node_name()}: {error}.",
                "Free some space there, or list the files by their absolute path on shared storage.",
            ) from None


def node_name() -> str:
    return f"node {ray.util.get_node_ip_address()} ({socket.gethostname()})"
