"""Asking a nursery to perform a job, from any process on its machine."""

import pickle
import re
import signal
import socket
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from raybench.errors import RaybenchError
from raybench.jobs import Check, Failure, Job, Result, Train, Trained

KILLS_FORGIVEN = 2
"""A killed child is more often the doing of an operator or the kernel than of the idea."""
ENGINE = re.compile(r"/raybench/(execution|plugins|training)/|<frozen ")


@dataclass(frozen=True)
class Request:
    """What the nursery knows of a job. The job itself follows, as bytes."""

    family: str | None
    fresh: bool
    """Whether it needs a child that has done nothing yet."""
    gpus: tuple[str, ...] | None
    """The GPUs that the child may see. None leaves it those of the nursery."""
    timeout: float | None
    make_room: bool
    """End the idle children first, for their memory."""


@dataclass(frozen=True)
class Ended:
    """The child died without a result."""

    exit_code: int
    timed_out: bool
    stack: str


@dataclass(frozen=True)
class Unusable:
    """The nursery could not warm up."""

    reason: str


Answer = bytes | Ended | Unusable


def family_of(job: Job) -> str | None:
    """A child that has done a job of a family is kept for that family's training."""
    return f"{job.track.id}/{job.arm.id}/{job.device}" if isinstance(job, Check | Train) else None


def perform(address: str, job: Job, gpus: tuple[str, ...] | None, timeout: float | None) -> Result:
    """Perform a job in a child of the nursery at `address`, halving a pack that runs out of memory."""
    request = Request(family_of(job), not isinstance(job, Train), gpus, timeout, make_room=False)
    result = _attempt(address, request, job)
    return _in_less_memory(address, replace(request, make_room=True), job) if _is_oom(result) else result


def _is_oom(result: Result) -> bool:
    return isinstance(result, Failure) and result.kind == "out_of_memory"


def _in_less_memory(address: str, request: Request, job: Job) -> Result:
    if not isinstance(job, Train) or len(job.runs) == 1:
        return _attempt(address, request, job)
    middle = len(job.runs) // 2
    trained = Trained(())
    for runs in (job.runs[:middle], job.runs[middle:]):
        half = replace(job, runs=runs)
        result = _attempt(address, request, half)
        if _is_oom(result) and len(runs) > 1:
            result = _in_less_memory(address, request, half)
        if not isinstance(result, Trained):
            return result
        trained = Trained(trained.runs + result.runs)
    return trained


def _attempt(address: str, request: Request, job: Job) -> Result:
    for _ in range(1 + KILLS_FORGIVEN):
        answer = _ask(address, request, job)
        if isinstance(answer, bytes):
            return pickle.loads(answer)
        if isinstance(answer, Ended) and (
            answer.timed_out or -answer.exit_code not in (signal.SIGKILL, signal.SIGTERM)
        ):
            break
        request = replace(request, make_room=True)
    if isinstance(answer, Ended):
        return _failure(answer, request.timeout)
    reason = answer.reason if isinstance(answer, Unusable) else "the process that imports torch keeps dying"
    raise RaybenchError(
        f"Cannot train on {socket.gethostname()}: {reason}.",
        'Check that `python -c "import numpy, torch"` works there, in the environment that runs raybench.',
    )


def _ask(address: str, request: Request, job: Job) -> Answer | None:
    """None when the nursery itself died. Its owner starts another at the same address."""
    try:
        with socket.socket(socket.AF_UNIX) as line:
            line.setblocking(True)
            line.connect(address)
            with Connection(line.detach()) as nursery:
                nursery.send(request)
                nursery.send(job)
                return nursery.recv()
    except (EOFError, OSError):
        return None


def _failure(ended: Ended, timeout: float | None) -> Failure:
    stack = _users_frames(ended.stack)
    if ended.timed_out:
        return Failure("timeout", f"a run took longer than the time-out of {timeout:g} s", stack)
    if ended.exit_code == -signal.SIGKILL:
        return Failure("out_of_memory", "its process was killed each time, most likely for lack of memory")
    if ended.exit_code < 0:
        return Failure("crash", f"its process crashed: {signal.strsignal(-ended.exit_code)}", stack)
    return Failure("crash", f"its process exited with status {ended.exit_code}", stack)


def _users_frames(stack: str) -> str:
    """A stack dump, innermost frame first, less the outer frames that are raybench's own."""
    lines = [line for line in stack.partition("\nExtension modules:")[0].splitlines() if line]
    own = [
        position for position, line in enumerate(lines) if line.startswith(" ") and not ENGINE.search(line)
    ]
    return "\n".join(lines[: own[-1] + 1] if own else lines)
