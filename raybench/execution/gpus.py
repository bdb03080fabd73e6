"""Finds this machine's GPUs, and says why torch cannot use them if it cannot. It does not import torch."""

import json
import os
import platform
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from raybench.cache import recall, remember
from raybench.errors import RaybenchError
from raybench.ids import digest

PROBE = Path(__file__).with_name("cuda_probe.py")
DEVICE_FILES = Path("/dev")
SECONDS_TO_ANSWER = 120
NO_GPU = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
# The list is empty if torch cannot start CUDA, and torch then warns of the reason.
ASK_TORCH = "import torch; print(*torch.cuda.get_arch_list())"
WHEELS = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class Gpu:
    """One NVIDIA GPU."""

    name: str
    memory: int
    """Its memory, in bytes."""
    capability: str
    """Its compute capability, such as "8.6"."""
    exclusive: bool
    """Whether its compute mode admits only one process at a time."""


class Obstacle(NamedTuple):
    """Why no GPU is used. The fix is empty if there is no sign of a GPU that the user would want used."""

    cause: str
    fix: str = ""


class NvidiaDriver(NamedTuple):
    """What the driver says: the newest CUDA that it supports and its GPUs, or else why it has none."""

    cuda: str | None
    gpus: tuple[Gpu, ...]
    obstacle: Obstacle | None


class TorchBuild(NamedTuple):
    """The installed torch's version, the CUDA that it was built for, and the file that says so."""

    version: str
    cuda: str | None
    file: Path


@cache
def torch_build() -> TorchBuild:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise RaybenchError("PyTorch is not installed.", "Install it with `pip install torch`.")
    file = Path(spec.origin).with_name("version.py")
    facts = runpy.run_path(str(file))
    return TorchBuild(facts["__version__"], facts.get("cuda"), file)


@cache
def nvidia_driver() -> NvidiaDriver:
    printed, complaint = _run_python("-I", "-S", str(PROBE), seconds=SECONDS_TO_ANSWER)
    answer: dict[str, Any] = json.loads(printed) if printed else {"error": complaint}
    if gpus := tuple(Gpu(**gpu) for gpu in answer.get("gpus", ())):
        return NvidiaDriver(answer["cuda"], gpus, None)
    if answer and answer.get("error", NO_GPU[0]) not in NO_GPU:
        fix = "See that `nvidia-smi` works. After an update of the driver, the machine needs a restart."
        return NvidiaDriver(None, (), Obstacle(f"NVIDIA's driver does not start: {answer['error']}.", fix))
    return NvidiaDriver(None, (), _why_no_gpu(has_driver=bool(answer)))


def _why_no_gpu(*, has_driver: bool) -> Obstacle:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if has_driver and visible is not None:
        fix = "" if visible in ("", "-1") else "Unset it, or name GPUs that `nvidia-smi -L` lists."
        return Obstacle(f"CUDA_VISIBLE_DEVICES={visible} leaves no GPU.", fix)
    if not has_driver and (DEVICE_FILES / "nvidiactl").exists():
        return Obstacle(
            "There is an NVIDIA GPU, but its driver's libcuda.so.1 cannot be loaded.",
            "Add its folder to LD_LIBRARY_PATH. On GKE that is /usr/local/nvidia/lib64.",
        )
    if (DEVICE_FILES / "kfd").exists():
        return Obstacle("raybench does not use AMD's GPUs.")
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return Obstacle("raybench does not use Apple's GPUs.")
    return Obstacle("No NVIDIA GPU was found.")


@cache
def obstacle_to_torch() -> Obstacle | None:
    """Return why the installed torch cannot train on this machine's GPUs, or None if it can."""
    driver, torch = nvidia_driver(), torch_build()
    if not driver.cuda:
        return driver.obstacle
    if not torch.cuda:
        return Obstacle(
            f"torch {torch.version} was built without CUDA, so it cannot use the {driver.gpus[0].name}.",
            f"Install a build for CUDA {driver.cuda} or earlier: see {WHEELS}",
        )
    if int(torch.cuda.split(".")[0]) > int(driver.cuda.split(".")[0]):
        return Obstacle(
            f"torch {torch.version} needs CUDA {torch.cuda}, and the driver supports only {driver.cuda}.",
            f"Update the driver, or install a build for CUDA {driver.cuda} or earlier: see {WHEELS}",
        )
    key = digest("architectures", str(torch.file), torch.file.stat().st_mtime_ns, driver.cuda)
    if not (architectures := recall(key)):
        # With no time limit, since a first import from a cluster's shared disk can take minutes.
        architectures, complaint = _run_python("-P", "-c", ASK_TORCH)
        if not architectures:
            return Obstacle(
                f"torch {torch.version} cannot start CUDA: {complaint}.",
                'See that `python -c "import torch; torch.ones(1).cuda()"` works.',
            )
        remember(key, architectures)
    for gpu in driver.gpus:
        if not _has_kernels(architectures, gpu):
            return Obstacle(
                f"torch {torch.version} has no kernels for the {gpu.name}, of compute capability "
                f"{gpu.capability}. It has them for {architectures}.",
                "Leave that GPU out with CUDA_VISIBLE_DEVICES, or install a build that has them. For a GPU "
                "older than 7.5: pip install torch --index-url https://download.pytorch.org/whl/cu126",
            )
    return None


def _has_kernels(architectures: str, gpu: Gpu) -> bool:
    """Compiled code (`sm`) runs on later GPUs of the same major version, and PTX (`compute`) on all later."""
    capability = tuple(map(int, gpu.capability.split(".")))
    return any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", architectures)
    )


def _run_python(*arguments: str, seconds: float | None = None) -> tuple[str, str]:
    """Return the last line that a new interpreter prints, and the best guess at why it printed none."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return "", f"it gave no answer in {seconds} s"
    complaints = re.findall(r"\w+(?:Warning|Error): (.+)", done.stderr) or [f"exit status {done.returncode}"]
    return done.stdout.strip().rpartition("\n")[2], complaints[-1].rstrip(".")
