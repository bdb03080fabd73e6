"""The life of a fork server's child, which performs the jobs of one arm."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from raybench import processes
from raybench.execution.sandbox import wire
from raybench.jobs import Check, Failure, Job, LanesRefused, Result, SmokeRun, Train, plugins_of, runs_script
from raybench.plugins.snapshot import importable_in_pools
from raybench.training.context import JobContext
from raybench.training.declared_reads import exempt_folder
from raybench.training.failures import failure
from raybench.training.runner import perform_with
from raybench.training.script import ScriptRunner


def serve(pipe: Connection, stack: int, gpus: tuple[str, ...] | None, folder: Path) -> None:
    """Perform jobs until one fails, leaves processes behind or cannot let go of its GPU.

    A crash writes its stack to `stack`.
    """
    if gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    del sys.argv[1:]  # Users' code may parse them.
    exempt_folder(folder)
    processes.adopt_orphans()
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False, chain=True)
    streams, lock = (sys.stdout, sys.stderr), threading.Lock()
    next_heartbeat = 0.0

    def send(kind: bytes, value: object = None) -> None:
        with lock:
            pipe.send_bytes(kind if value is None else kind + pickle.dumps(value))

    def heartbeat() -> None:
        nonlocal next_heartbeat
        if time.monotonic() >= next_heartbeat:
            next_heartbeat = time.monotonic() + wire.HEARTBEAT_SECONDS
            send(wire.HEARTBEAT)

    context = JobContext(heartbeat, partial(send, wire.EVENT), folder / "runs")
    while True:
        job = pipe.recv()
        with importable_in_pools([plugin.code for plugin in plugins_of(job)], folder / "modules"):
            result = _perform(job, context)
        for stream in streams:
            with suppress(OSError, ValueError):
                stream.flush()
        if _has_children():
            send(wire.LAST_RESULT, result)
            # Python's own shutdown lets pools remove their semaphores and shared memory.
            return
        if isinstance(result, Failure | LanesRefused) or (gpus and not _release_gpu(job)):
            send(wire.LAST_RESULT, result)
            os._exit(0)
        send(wire.RESULT, result)


def _perform(job: Job, context: JobContext) -> Result:
    """Perform a job, without importing torch if it is a script's."""
    if not runs_script(job):
        from raybench.execution.sandbox import work

        return work.perform(job, context)
    assert isinstance(job, Check | SmokeRun | Train)
    try:
        return perform_with(ScriptRunner(), job, context)
    except Exception as error:
        return failure(error)


def _release_gpu(job: Job) -> bool:
    if runs_script(job):
        return True
    from raybench.training import cuda_state

    return cuda_state.release()


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
