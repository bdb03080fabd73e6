"""Works out the size and the number of slots. A slot holds a share of a node's GPUs, or else some cores."""

import math
from typing import NamedTuple

from raybench.execution import machine
from raybench.execution.ray.messages import ResourceRequest

PRECISION = 10_000
"""Ray counts resources in ten-thousandths."""


def default_share(gpus: float, workers: int | None) -> float:
    """Return a whole GPU for each trial, or less when more workers than GPUs were asked for."""
    if not gpus:
        return 0
    return PRECISION // math.ceil((workers or 1) / gpus) / PRECISION


class TrialSize(NamedTuple):
    """What each trial holds. One with GPUs holds no core, unless cores were asked for."""

    gpus: float
    cores: int

    @property
    def bundle(self) -> dict[str, float]:
        return {kind: amount for kind, amount in (("GPU", self.gpus), ("CPU", self.cores)) if amount}

    def slots_on(self, cores: float, gpus: float) -> int:
        """Return how many such trials fit on a node."""
        by_cores = [int(cores // self.cores)] if self.cores else []
        if self.gpus > 1:
            return min([int(gpus // self.gpus), *by_cores])
        by_gpus = [int(gpus) * (PRECISION // int(self.gpus * PRECISION))] if self.gpus else []
        return min(by_gpus + by_cores)


def trial_size(request: ResourceRequest, gpus: float, fewest_cores: int) -> TrialSize:
    """Return the size of a trial, given all the GPUs and the cores of the smallest node that has any."""
    share = default_share(gpus, request.workers) if request.gpus_per_trial is None else request.gpus_per_trial
    whole_node = request.scripts and not request.workers
    return TrialSize(share, request.cpus_per_trial or (0 if share else fewest_cores if whole_node else 1))


def embedded_node(request: ResourceRequest) -> tuple[int, int]:
    """Return the cores and the GPUs that an embedded Ray is given. `--workers` may overbook the cores."""
    cores = request.workers * (request.cpus_per_trial or 1) if request.workers else machine.cores()
    return cores, machine.cuda_gpus(any_framework=request.scripts)
