"""Works out the size and the number of slots. A slot holds a share of a node's GPUs, or else some cores."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raybench.errors import InputError
from raybench.execution import machine
from raybench.execution.ray.messages import ResourceRequest

PRECISION = 10_000
"""Ray counts resources in ten-thousandths."""
GPU_MODEL = "accelerator_type:"
"""Ray gives each node with GPUs a resource that is named so, and then after their model."""

Resources = Mapping[str, float]


def default_share(gpus: float, workers: int | None) -> float:
    """Return a whole GPU for each trial, or less when more workers than GPUs were asked for."""
    if not gpus:
        return 0
    return PRECISION // math.ceil((workers or 1) / gpus) / PRECISION


class TrialSize(NamedTuple):
    """What each trial holds. One with GPUs holds no core, unless cores were asked for."""

    gpus: float
    cores: int
    gpu_model: str = ""
    """The resource that keeps trials on one model of GPU, on a cluster that has several."""

    @property
    def bundle(self) -> dict[str, float]:
        amounts = {"GPU": self.gpus, "CPU": self.cores, self.gpu_model: bool(self.gpu_model) / PRECISION}
        return {kind: amount for kind, amount in amounts.items() if amount}

    def slots_in(self, node: Resources) -> int:
        """Return how many such trials fit in a node's resources."""
        if self.gpu_model and self.gpu_model not in node:
            return 0
        return self.slots_on(node.get("CPU", 0), node.get("GPU", 0))

    def slots_on(self, cores: float, gpus: float) -> int:
        """Return how many such trials fit on a node."""
        by_cores = [int(cores // self.cores)] if self.cores else []
        if self.gpus > 1:
            return min([int(gpus // self.gpus), *by_cores])
        by_gpus = [int(gpus) * (PRECISION // int(self.gpus * PRECISION))] if self.gpus else []
        return min(by_gpus + by_cores)


def trial_size(request: ResourceRequest, nodes: Sequence[Resources]) -> TrialSize:
    """Return the size of a trial on these nodes. Of several models of GPU, it takes the most numerous."""
    models: Counter[str] = Counter()
    for node in nodes:
        models.update({kind: int(node.get("GPU", 0)) for kind in node if kind.startswith(GPU_MODEL)})
    model = max(sorted(models), key=models.__getitem__) if len(+models) > 1 else ""
    gpus = models[model] or sum(int(node.get("GPU", 0)) for node in nodes)
    share = default_share(gpus, request.workers) if request.gpus_per_trial is None else request.gpus_per_trial
    fewest_cores = max(1, int(min((node["CPU"] for node in nodes if node.get("CPU")), default=1)))
    whole_node = request.scripts and not request.workers
    cores = request.cpus_per_trial or (0 if share else fewest_cores if whole_node else 1)
    return TrialSize(share, cores, model if share else "")


def checked_size(request: ResourceRequest, nodes: Sequence[Resources]) -> TrialSize:
    """Return the size of a trial, and refuse more than any node has or than can be known to be wanted."""
    size = trial_size(request, nodes)
    gpus, cores = (max((node.get(kind, 0) for node in nodes), default=0) for kind in ("GPU", "CPU"))
    if not (gpus or cores) and request.gpus_per_trial is None:
        raise InputError(
            "No node that can train is up, so it is not known whether the cluster's nodes have GPUs.",
            "Give --gpus-per-trial 1, or 0 to train on cores. The sweep then waits for nodes to join.",
        )
    # Only the user knows what an autoscaler can add to a cluster.
    if request.address and not (gpus or (cores and not size.gpus)):
        return size
    where = "no node of the cluster has more than" if request.address else "this machine can use"
    asked = {"gpus": (size.gpus, gpus, "GPU"), "cpus": (request.cpus_per_trial or 0, cores, "core")}
    for flag, (amount, most, unit) in asked.items():
        if amount > most:
            obstacle = None if most else machine.hardware(any_framework=request.scripts).obstacle
            cause, fix = obstacle or ("", "")
            limit = f"{where} {most:g} {unit}{'s' * (most != 1)}"
            raise InputError(
                f"--{flag}-per-trial is {amount:g}, but {limit}. {cause}".strip(),
                f"Give at most {most:g}." if most else fix or "Leave it out.",
            )
    return size


def embedded_node(request: ResourceRequest) -> dict[str, float]:
    """Return the resources of an embedded Ray, as Ray names them. `--workers` may overbook the cores."""
    cores = request.workers * (request.cpus_per_trial or 1) if request.workers else machine.cores()
    gpus = machine.hardware(any_framework=request.scripts).usable_gpus
    return {"CPU": cores, "GPU": gpus} | json.loads(os.environ.get("RAY_OVERRIDE_RESOURCES", "{}"))
