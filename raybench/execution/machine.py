"""What this machine can train on, found without importing torch."""

import os
import runpy
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from raybench.errors import RaybenchError
from raybench.ids import SEMANTICS_VERSION
from raybench.protocol.comparison import Platform

# Run in a process of its own: one that has initialised CUDA can no longer fork children that use it.
COUNT_GPUS = """
import ctypes, sys
cuda, count, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or cuda.cuDriverGetVersion(ctypes.byref(version))
print(count.value if version.value // 1000 >= int(sys.argv[1]) else 0)
"""


@cache
def _torch_build() -> dict[str, Any]:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise RaybenchError("PyTorch is not installed.", "Install it with `pip install torch`.")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))


def platform(*, use_gpus: bool = True, any_framework: bool = False) -> Platform:
    torch_minor = ".".join(_torch_build()["__version__"].split(".")[:2])
    return Platform(
        "cuda" if use_gpus and cuda_gpus(any_framework) else "cpu", torch_minor, SEMANTICS_VERSION
    )


@cache
def cuda_gpus(any_framework: bool = False) -> int:
    """Return how many GPUs the installed torch can use, or how many there are for any framework."""
    cuda = "0" if any_framework else _torch_build().get("cuda")
    if not cuda:
        return 0
    command = [sys.executable, "-I", "-S", "-c", COUNT_GPUS, cuda.split(".")[0]]
    return int(subprocess.run(command, capture_output=True, check=False).stdout or 0)


def cores() -> int:
    """The cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, int(quota) // int(period)))
    return count
