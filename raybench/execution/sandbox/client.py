"""Has a fork server perform a job, from any process on its machine, and follows the job to its end."""

import pickle
import re
import shutil
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from raybench.errors import RaybenchError
from raybench.execution.sandbox.wire import Broken, CancelRequest, Died, JobRequest, LanesExpected
from raybench.ids import digest
from raybench.jobs import (
    Check,
    CheckpointNews,
    Failure,
    Job,
    Progress,
    Result,
    RunEvent,
    RunResult,
    Train,
    Trained,
    plugins_of,
    runs_script,
    uses_lanes,
)

KILLS_FORGIVEN = 2
"""A killed child is more often the doing of an operator or the kernel than of the idea."""
NEVER_RETRIED = ("timeout", "input", "unfit")
BATCH_SECONDS = 1.0
"""Runs quicker than this are held back for up to this long, so that the lake gets one file for many."""
ENGINE = re.compile(r"/raybench/(execution|plugins|training|lanes)/|<frozen ")


class Output(NamedTuple):
    """What a job has sent since it was last read. The result is None until it ends."""

    events: list[RunEvent]
    result: Result | None = None


class ServerGone(RaybenchError):
    """Nothing answers at the fork server's address."""


def reuse_key(job: Job) -> str | None:
    """Return the key for reusing a child process: the track, the arm, the device and the local modules.

    An edit to a comment changes no id, but a child can hold only one text of each local module.
    """
    # Probes bring another arm's code into the child, after which it must train nothing more.
    if not isinstance(job, Check | Train) or (isinstance(job, Train) and job.probes):
        return None
    modules = [{name: source.text for name, source in part.code.modules.items()} for part in plugins_of(job)]
    return f"{job.track.id}/{job.arm.id}/{job.device}/{digest(modules)}"


def cancel(address: str, ticket: int) -> None:
    """Have the server stop a job and every process that the job started."""
    _tell(address, CancelRequest(ticket))


def expect_lanes(address: str) -> None:
    """Have the server import lanes and start to build their kernel, ahead of the job that needs them."""
    _tell(address, LanesExpected())


def _tell(address: str, message: CancelRequest | LanesExpected) -> None:
    with suppress(OSError), _connect(address) as server:
        server.send(message)


def _connect(address: str) -> Connection:
    with socket.socket(socket.AF_UNIX) as line:
        line.setblocking(True)
        line.connect(address)
        return Connection(line.detach())


class JobStream:
    """One job on a fork server.

    It is tried again if its process is killed from outside, and a pack that runs out of memory is halved.
    Runs that have ended are never repeated.
    """

    def __init__(
        self, address: str, ticket: int, job: Job, gpus: tuple[str, ...] | None, timeout: float | None
    ) -> None:
        self._address = address
        self._job = job
        self._runs = list(job.runs) if isinstance(job, Train) else []
        """The runs that have not ended."""
        self._pack_size = len(self._runs)
        self._kills = 0
        self._server: Connection | None = None
        earlier = job.after_failure if isinstance(job, Train) else None
        lacked_memory = bool(earlier and earlier.kind == "out_of_memory")
        self._request = JobRequest(
            ticket,
            reuse_key(job),
            fresh=bool(earlier) or not isinstance(job, Train),
            gpus=gpus,
            timeout=timeout,
            torch=not runs_script(job),
            lanes=uses_lanes(job),
            free_memory=lacked_memory,
            exclusive=lacked_memory,
        )

    def read(self) -> Output:
        """Block until the job has something to tell."""
        events: list[RunEvent] = []
        due: float | None = None
        while (message := self._receive(due)) is not None:
            if not isinstance(message, RunEvent):
                self._server = None
                if result := self._after_attempt(message):
                    return Output(events, result)
                continue
            events.append(message)
            due = due or time.monotonic() + BATCH_SECONDS
            if isinstance(message, RunResult):
                self._runs = [spec for spec in self._runs if spec.run_id != message.run_id]
            # After the last run the result follows at once, and is worth waiting for.
            slow = isinstance(message, RunResult) and message.seconds >= BATCH_SECONDS
            if isinstance(message, CheckpointNews) and message.kind == "saved":
                self._kills = 0  # A run that gets further is not the cause of its kills.
            if isinstance(message, Progress | CheckpointNews) or (slow and self._runs):
                due = time.monotonic()
        return Output(events)

    def _receive(self, due: float | None) -> RunEvent | Result | Died | Broken | ServerGone | None:
        """Return the next message of the present attempt, or None if there is none by the time `due`."""
        try:
            if self._server is None:
                job, runs = self._job, tuple(self._runs[: self._pack_size])
                self._server = _connect(self._address)
                self._server.send(self._request)
                self._server.send(replace(job, runs=runs) if isinstance(job, Train) else job)
            if due and not self._server.poll(max(0, due - time.monotonic())):
                return None
            message = self._server.recv()
        except (EOFError, OSError):
            return ServerGone(*_cannot_train("the process that imports torch keeps dying"))
        return pickle.loads(message) if isinstance(message, bytes) else message

    def _after_attempt(self, outcome: Result | Died | Broken | ServerGone) -> Result | None:
        """Return the job's result, or None to make another attempt."""
        if isinstance(outcome, Broken):
            raise RaybenchError(*_cannot_train(outcome.reason))
        if isinstance(self._job, Train) and not self._runs:
            return Trained()
        # The owner of a server that dies starts another at the same address.
        if (isinstance(outcome, ServerGone) or _was_killed(outcome)) and self._kills < KILLS_FORGIVEN:
            self._kills += 1
            self._request = replace(self._request, free_memory=True)
            return None
        if isinstance(outcome, ServerGone):
            raise outcome
        result = _failure(outcome, self._request.timeout) if isinstance(outcome, Died) else outcome
        if isinstance(result, Trained):
            return None
        if not isinstance(result, Failure):
            self._delete_folder()
            return result
        attempted = min(self._pack_size, len(self._runs))
        if result.kind == "out_of_memory" and (attempted > 1 or not self._request.free_memory):
            self._pack_size = (attempted + 1) // 2
            self._request = replace(self._request, free_memory=True)
            return None
        if isinstance(self._job, Train) and (self._job.after_failure or result.kind in NEVER_RETRIED):
            self._delete_folder()
        return replace(result, run_id=self._runs[0].run_id if self._runs else None)

    def _delete_folder(self) -> None:
        """Delete the folder of a run that failed or was cancelled, which a later sweep must not find."""
        for spec in self._runs[:1]:
            shutil.rmtree(Path(self._address).with_name("runs") / spec.run_id, ignore_errors=True)


def _was_killed(outcome: object) -> bool:
    return (
        isinstance(outcome, Died)
        and not outcome.timed_out
        and -outcome.exit_code in (signal.SIGKILL, signal.SIGTERM)
    )


def _cannot_train(reason: str) -> tuple[str, str]:
    return (
        f"Cannot train on {socket.gethostname()}: {reason}.",
        'Check that `python -c "import numpy, torch"` works there, in the environment that runs raybench.',
    )


def _failure(died: Died, timeout: float | None) -> Failure:
    stack = _users_frames(died.stack)
    if died.timed_out:
        return Failure("timeout", f"a run took longer than the time-out of {timeout:g} s", stack)
    if died.exit_code == -signal.SIGKILL:
        return Failure("out_of_memory", "its process was killed each time, most likely for lack of memory")
    if died.exit_code < 0:
        return Failure("crash", f"its process crashed: {signal.strsignal(-died.exit_code)}", stack)
    return Failure("crash", f"its process exited with status {died.exit_code}", stack)


def _users_frames(stack: str) -> str:
    """Return a stack dump, innermost frame first, less the outer frames that are raybench's own."""
    lines = [line for line in stack.partition("\nExtension modules:")[0].splitlines() if line]
    own = [
        position for position, line in enumerate(lines) if line.startswith(" ") and not ENGINE.search(line)
    ]
    return "\n".join(lines[: own[-1] + 1] if own else lines)
