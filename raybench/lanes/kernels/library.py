"""This module builds native.c with the system's C compiler, once for each machine. It imports no torch."""

import ctypes
import fcntl
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from raybench.c_compiler import c_compiler
from raybench.cache import cache_folder

SOURCE = Path(__file__).with_name("native.c")
FLAGS = ("-O2", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast", "-shared", "-fPIC", "-w")
TUNING = ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ()
SECONDS_TO_BUILD = 120


def _file_name() -> str | None:
    if not (compiler := c_compiler()):
        return None
    sources = [path.read_bytes() for path in sorted(SOURCE.parent.glob("native*.[ch]"))]
    # Machines with different processors may share a home folder.
    identity = (sources, compiler, os.stat(compiler[0]).st_mtime, FLAGS, platform.machine(), _processor())
    return f"native-{hashlib.sha256(repr(identity).encode()).hexdigest()[:20]}.so"


@cache
def library() -> ctypes.CDLL | None:
    """The native kernel, or None if this machine cannot build it."""
    if name := _file_name():
        with suppress(OSError, subprocess.SubprocessError, RuntimeError):
            return _load(cache_folder() / name)
        with suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as folder:
            return _load(Path(folder, name))
    return None


def wait_for_library(tick: Callable[[], None]) -> None:
    """The build is no part of a run, so it must not count against a run's time-out."""
    loading = threading.Thread(target=library)
    loading.start()
    while loading.is_alive():
        tick()
        loading.join(0.1)


def start_building() -> None:
    """Begin the first build in another process, so that it overlaps the rest of a sweep's start."""
    with suppress(OSError, RuntimeError):
        if (name := _file_name()) and not (cache_folder() / name).exists():
            # By its path, since importing its package would import torch.
            environment = {**os.environ, "PYTHONPATH": str(SOURCE.parents[3])}
            os.posix_spawn(sys.executable, [sys.executable, "-P", "-S", __file__], environment)


def _load(path: Path) -> ctypes.CDLL:
    if path.exists():
        with suppress(OSError):
            return ctypes.CDLL(str(path))
        path.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(f".{platform.node()}.part")
            command = [*(c_compiler() or ()), *FLAGS, *TUNING, str(SOURCE), "-o", str(unfinished), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=SECONDS_TO_BUILD)
            unfinished.replace(path)
    return ctypes.CDLL(str(path))


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.processor()


if __name__ == "__main__":
    library()
