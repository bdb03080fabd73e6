"""Starts and watches the further processes of a data-parallel job. The child itself is the first rank.

They are new interpreters, since a process that has used CUDA cannot fork. Each performs the same job, and
only the first rank's results are passed on.
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import cast

import torch

from raybench import processes
from raybench.jobs import Check, Failure, Job, Measure, Result, SmokeRun, TrackJob, Train
from raybench.training import ranks
from raybench.training.context import JobContext
from raybench.training.failures import failure

Perform = Callable[[Job, JobContext], Result]

BOOTSTRAP = """
import sys
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
sys.path[:] = pipe.recv()
from raybench.execution.sandbox import other_ranks, work
work.warm_up()
other_ranks.serve(pipe, work.perform_here)
"""
SECONDS_FOR_THE_CAUSE = 3.0
"""A first rank that fails waits this long to hear whether another failed first."""
SECONDS_TO_NOTICE = 30.0
"""NCCL waits on a dead rank without an error, so the first rank is ended this long after another fails."""


def are_needed(job: Job) -> bool:
    return isinstance(job, Check | SmokeRun | Train | Measure) and job.track.ranks > 1


def perform_together(job: Job, context: JobContext, perform: Perform) -> Result:
    """Perform a job on all its ranks. Return the first rank's result, or the failure that ended any."""
    assert isinstance(job, TrackJob)
    with tempfile.TemporaryDirectory(prefix="raybench-ranks-") as folder:
        meeting_file = Path(folder, "store")
        others = _OtherRanks(job, meeting_file)
        try:
            result = _as_rank(job, context, ranks.Rank(0, job.track.ranks), meeting_file, perform)
            others.done.set()
            failed = isinstance(result, Failure)
            if not failed:
                ranks.leave()
            others.watcher.join(SECONDS_FOR_THE_CAUSE if failed else None)
            return others.failure or result
        finally:
            others.end()


def serve(pipe: Connection, perform: Perform) -> None:
    """Perform one job as a further rank."""
    job, rank, meeting_file = pipe.recv()
    result = _as_rank(job, JobContext(), rank, meeting_file, perform)
    pipe.send(result if isinstance(result, Failure) else None)
    if isinstance(result, Failure):
        os._exit(0)
    ranks.leave()


def _as_rank(job: Job, context: JobContext, rank: ranks.Rank, meeting_file: Path, perform: Perform) -> Result:
    assert isinstance(job, TrackJob)
    try:
        with ranks.joined(rank, meeting_file, job.device):
            return perform(job, context)
    except Exception as error:
        return failure(error)


class _OtherRanks:
    """The processes of ranks 1 and up, and a thread that waits for each of them to end."""

    def __init__(self, job: TrackJob, meeting_file: Path) -> None:
        self.failure: Failure | None = None
        self.done = threading.Event()
        """Set once the first rank has left its job."""
        self._ending = False
        self._processes: dict[Connection, tuple[int, subprocess.Popen[bytes]]] = {}
        if isinstance(job, Train) and job.checkpoints:
            # All hold the same state, so they resume from the first rank's checkpoint and save none.
            job = replace(job, checkpoints=replace(job.checkpoints, seconds=math.inf))
        for number in range(1, job.track.ranks):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", BOOTSTRAP, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=_environment(number, job.device),
                )
            self._processes[ours] = number, process
        self.watcher = threading.Thread(target=self._watch, args=(job, meeting_file), daemon=True)
        self.watcher.start()

    def _watch(self, job: TrackJob, meeting_file: Path) -> None:
        for pipe, (number, _) in self._processes.items():
            with suppress(OSError):
                pipe.send(sys.path)
                pipe.send((job, ranks.Rank(number, job.track.ranks), meeting_file))
        waiting = list(self._processes)
        while waiting and not self.failure:
            # A dead rank's loader workers hold its pipe open for a while, so its exit is looked for too.
            ready = wait(waiting, timeout=0.5)
            for pipe in [p for p in waiting if p in ready or self._processes[p][1].poll() is not None]:
                waiting.remove(pipe)
                self.failure = self._outcome(pipe) or self.failure
        if self.failure and not self.done.wait(SECONDS_TO_NOTICE):
            print(f"raybench: {self.failure.message}\n{self.failure.detail}", file=sys.stderr, flush=True)
            os._exit(1)

    def _outcome(self, pipe: Connection) -> Failure | None:
        number, process = self._processes[pipe]
        with suppress(EOFError, OSError):
            if pipe.poll():
                return cast(Failure | None, pipe.recv())
        status = process.wait()
        if self._ending:
            return None
        if -status in (signal.SIGKILL, signal.SIGTERM):
            # The fork server's client tries a killed job again, from its checkpoint.
            os.kill(os.getpid(), signal.SIGKILL)
        how = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        return Failure("crash", f"the process of rank {number} {how}")

    def end(self) -> None:
        self._ending = True
        self.done.set()
        for _, process in self._processes.values():
            if process.poll() is None:
                processes.kill_tree(process.pid)
            process.wait()
        self.watcher.join()
        for pipe in self._processes:
            pipe.close()


def _environment(number: int, device: str) -> dict[str, str]:
    """Rotate the visible GPUs, so that the first one that each rank sees is its own."""
    if device != "cuda":
        return dict(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    gpus = visible.split(",")
    first = number % len(gpus)
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])}
