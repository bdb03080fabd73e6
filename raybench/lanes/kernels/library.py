"""This module builds native.c with the system's C compiler, once for each machine. It imports no torch."""

import ctypes
import fcntl
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from raybench import c_compiler
from raybench.c_compiler import BuildFailed
from raybench.cache import cache_folder
from raybench.ids import digest

SOURCE = Path(__file__).with_name("native.c")

spare_folders: list[Path] = []
"""Where the library goes if the cache cannot hold it, so that a sweep's processes still build it once."""


def _file_name() -> str:
    sources = [path.read_text() for path in sorted(SOURCE.parent.glob("native*.[ch]"))]
    return f"native-{digest(sources, c_compiler.identity())}.so"


def library() -> ctypes.CDLL | None:
    """Return the native kernel, or None if this machine cannot build it."""
    return found if isinstance(found := library_or_error(), ctypes.CDLL) else None


@cache
def library_or_error() -> ctypes.CDLL | str:
    """Return the native kernel, or the reason why this machine cannot build it."""
    if not c_compiler.command():
        return "there is no C compiler"
    name = _file_name()
    for folder in (cache_folder(), *spare_folders):
        with suppress(OSError, BuildFailed):
            return _load(folder / name)
    try:
        with tempfile.TemporaryDirectory() as temporary:
            return _load(Path(temporary, name))
    except (OSError, BuildFailed) as error:
        return str(error)


def wait_for_library(tick: Callable[[], None]) -> None:
    """The build is no part of a run, so it must not count against a run's time-out."""
    loading = threading.Thread(target=library)
    loading.start()
    while loading.is_alive():
        tick()
        loading.join(0.1)


def start_building() -> None:
    """Begin the first build in another process, so that it overlaps the rest of a sweep's start."""
    with suppress(OSError):
        if c_compiler.command() and not (cache_folder() / _file_name()).exists():
            # By its path, since importing its package would import torch.
            words = [sys.executable, "-P", "-S", __file__, *map(str, spare_folders)]
            os.posix_spawn(sys.executable, words, {**os.environ, "PYTHONPATH": str(SOURCE.parents[3])})


def _load(path: Path) -> ctypes.CDLL:
    path.parent.mkdir(parents=True, exist_ok=True)
    if os.statvfs(path.parent).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise OSError(f"{path.parent} is mounted noexec")
    if path.exists():
        with suppress(OSError):
            return ctypes.CDLL(str(path))
        path.unlink(missing_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        # The lock only saves builds, and Lustre may have none.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(f".{uuid.uuid4().hex}.part")
            c_compiler.build(SOURCE, unfinished)
            unfinished.replace(path)
    return ctypes.CDLL(str(path))


if __name__ == "__main__":
    spare_folders += map(Path, sys.argv[1:])
    library()
