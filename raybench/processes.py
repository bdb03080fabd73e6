"""What raybench's own processes share: their environment, their memory, and how their descendants end."""

import ctypes
import gc
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
REPLACED = "RAYBENCH_REPLACED"


def environment_with(changes: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment with some changes, and a record of what they replaced."""
    return {**os.environ, **changes, REPLACED: json.dumps({name: os.environ.get(name) for name in changes})}


def users_environment() -> dict[str, str]:
    """Return this process's environment without the changes that raybench made for its own sake."""
    restored = {**os.environ, **json.loads(os.environ.get(REPLACED, "{}")), REPLACED: None}
    return {name: value for name, value in restored.items() if value is not None}


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Keep what a block of imports makes out of garbage collections, now and later.

    Imports make no garbage worth finding, and a forked child copies each page that a collection touches.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def adopt_orphans() -> None:
    """On Linux, become the parent of any descendant whose own parent ends, so that it can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children(pid: int) -> list[int]:
    """Return the ids of a process's children. Linux lists them, where psutil would read every process."""
    with suppress(OSError):
        if lists := list(Path(f"/proc/{pid}/task").glob("*/children")):
            return [int(child) for listed in lists for child in listed.read_text().split()]
    with suppress(psutil.Error):
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True) if children(pid) else []
    return []


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants. It is stopped first, so that it cannot start another meanwhile."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        root.suspend()
        kill([*descendants(pid), root])


def resident_bytes(pid: int) -> int:
    """Return the memory that a process uses, with all that it shares."""
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def private_bytes(pid: int) -> int:
    """Return the memory that ending a process would free. This walks its pages, which takes milliseconds."""
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_full_info().uss
    return 0
