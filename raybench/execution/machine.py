"""What this machine can train on, found without importing torch."""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raybench import c_compiler
from raybench.execution import gpus
from raybench.execution.gpus import Gpu, Obstacle
from raybench.ids import SEMANTICS_VERSION
from raybench.protocol.comparison import Platform

CGROUPS = Path("/sys/fs/cgroup")
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""A container's quota and its period are in these files, under cgroup v2 and under v1."""


@dataclass(frozen=True)
class Hardware:
    """What one machine has to train with."""

    name: str
    processor: str
    cores: int
    memory: int
    """Its memory, in bytes."""
    python: str
    torch: str
    driver_cuda: str | None
    """The newest CUDA that NVIDIA's driver supports."""
    gpus: tuple[Gpu, ...]
    obstacle: Obstacle | None
    """Why runs cannot use the GPUs, if they cannot."""
    compiler: str | None
    compiler_error: str | None
    """Why the compiler that was found cannot build the native kernel of lanes."""

    @property
    def usable_gpus(self) -> int:
        return 0 if self.obstacle else len(self.gpus)

    @property
    def gpu_model(self) -> str:
        return " and ".join(sorted({gpu.name for gpu in self.gpus}))

    def platform(self, *, use_gpus: bool = True) -> Platform:
        on_gpus = use_gpus and self.usable_gpus
        return Platform(
            "cuda" if on_gpus else "cpu",
            ".".join(self.torch.split(".")[:2]),
            SEMANTICS_VERSION,
            model=self.gpu_model if on_gpus else "",
            has_compiler=bool(self.compiler and not self.compiler_error),
        )


def hardware(*, any_framework: bool = False) -> Hardware:
    """Describe this machine. With `any_framework`, a GPU is usable whether or not torch can use it."""
    driver, compiler = gpus.nvidia_driver(), c_compiler.command()
    return Hardware(
        name=socket.gethostname(),
        processor=c_compiler.about_processor("model name"),
        cores=cores(),
        memory=psutil.virtual_memory().total,
        python=sys.version.split()[0],
        torch=gpus.torch_build().version,
        driver_cuda=driver.cuda,
        gpus=driver.gpus,
        obstacle=driver.obstacle if any_framework else gpus.obstacle_to_torch(),
        compiler=compiler[0] if compiler else None,
        compiler_error=c_compiler.why_broken() if compiler else None,
    )


def cores() -> int:
    """Return how many cores this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (CGROUPS / name).read_text().split())
            count = min(count, max(1, quota // period)) if quota > 0 else count
    return count
