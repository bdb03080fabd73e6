"""Ends whole trees of processes, including those that left their process group."""

import ctypes
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, become the parent of any descendant whose own parent ends, so that it can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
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


def private_bytes(pid: int) -> int:
    """Return the memory that ending a process would free."""
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_full_info().uss
    return 0
