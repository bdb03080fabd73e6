"""What the machines that a sweep could use say of themselves."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec

from raybench.errors import RaybenchError
from raybench.execution import machine
from raybench.execution.machine import Hardware

LOGICAL_GPUS = "RAYBENCH_LOGICAL_GPUS"
"""On a node where this is set, Ray may count GPUs that do not exist. Their slots train on the CPU."""
MEMORY_MONITOR = "RAY_memory_monitor_refresh_ms"
NEEDED = {
    **{module: module for module in ("torch", "numpy", "psutil")},
    **dict.fromkeys(("pandas", "pyarrow", "fsspec"), "ray[tune]"),
}
"""The modules that a node needs, and what to install for each."""


@dataclass(frozen=True)
class NodeFacts:
    """What a node of a cluster says of itself."""

    hardware: Hardware
    logical_gpus: bool
    has_memory_monitor: bool
    """Whether Ray kills its own workers there when memory runs low."""


@dataclass(frozen=True)
class TakeInventory:
    """Sent in place of `Begin`, this has the Ray driver answer with an `Inventory` and run no job."""


@dataclass(frozen=True)
class Inventory:
    """Ray's resources on each live node that has a core or a GPU, and what that node said."""

    nodes: list[tuple[dict[str, float], NodeFacts | RaybenchError]]


def facts_here(name: str, any_framework: bool) -> NodeFacts | RaybenchError:
    """Describe the node on which this runs, or say why it cannot train."""
    if missing := [module for module in NEEDED if not getattr(find_spec(module), "origin", None)]:
        packages = " ".join(dict.fromkeys(f"'{NEEDED[module]}'" for module in missing))
        return RaybenchError(
            f"Cannot train on {name}: it lacks {' and '.join(missing)}.",
            f"Run `pip install {packages}` there, in the environment that Ray runs in.",
        )
    hardware = replace(machine.hardware(any_framework=any_framework), name=name)
    return NodeFacts(hardware, bool(os.environ.get(LOGICAL_GPUS)), os.environ.get(MEMORY_MONITOR) != "0")
