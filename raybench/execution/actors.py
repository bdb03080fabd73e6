"""What runs in Ray's workers. They import neither torch nor an idea: they pass jobs to a nursery."""

import pickle
import socket
import threading
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import ray

from raybench.errors import RaybenchError
from raybench.execution import machine, requests, shipping
from raybench.execution.nursery import Nursery
from raybench.jobs import Failure, Job, Result
from raybench.protocol.comparison import Platform

NEEDED = {"torch": "torch", "numpy": "numpy", **dict.fromkeys(("pandas", "pyarrow", "fsspec"), "ray[tune]")}
"""The modules that a node needs, and what to install for each."""


@dataclass(frozen=True)
class Errand:
    """A job, with all that a worker needs to have it performed."""

    job: Job
    nursery: str
    gpus: tuple[str, ...]
    timeout: float | None
    files: dict[str, ray.ObjectRef] | None
    """The job's data files by hash, or None where the worker shares the driver's disk."""

    def __deepcopy__(self, memo: object) -> "Errand":
        return self  # Tune copies a trial's config several times

    def __repr__(self) -> str:
        return "Errand"

    def run(self) -> bytes:
        """The pickled result. Tune would otherwise walk through it, and drop a worker that raises."""
        try:
            return pickle.dumps(self._perform())
        except RaybenchError as error:
            return pickle.dumps(error)

    def _perform(self) -> Result:
        if self.files is None:
            return requests.perform(self.nursery, self.job, self.gpus, self.timeout)
        try:
            job = shipping.unpack(self.job, self.files, ray.get, Path(self.nursery).with_name("files"))
        except OSError as error:
            raise RaybenchError(
                f"Cannot copy data files to {node_name()}: {error}.",
                "Free some space there, or list the files by their absolute path on shared storage.",
            ) from None
        result = requests.perform(self.nursery, job, self.gpus, self.timeout)
        if isinstance(result, Failure) and result.kind == "input":
            # The plug-in loaded on the driver, so the mistake may be this node's: a missing package, say.
            return replace(result, message=f"On {node_name()}: {result.message}")
        return result


def node_name() -> str:
    return f"node {ray.util.get_node_ip_address()} ({socket.gethostname()})"


@dataclass(frozen=True)
class Seat:
    """Where Ray put a slot."""

    node: str
    gpus: tuple[str, ...]
    actor: str


@ray.remote
class PoolWorker:
    def seat(self) -> Seat:
        context = ray.get_runtime_context()
        return Seat(context.get_node_id(), tuple(map(str, ray.get_gpu_ids())), context.get_actor_id())

    def perform(self, errand: Errand) -> bytes:
        return errand.run()


@dataclass(frozen=True)
class Host:
    name: str
    nursery: str
    platform: Platform


@ray.remote(num_cpus=0)
class Keeper:
    """Keeps the nursery of one node of a cluster."""

    def open(self, use_gpus: bool) -> Host | RaybenchError:
        missing = [module for module in NEEDED if not getattr(find_spec(module), "origin", None)]
        if missing:
            packages = " ".join(dict.fromkeys(f"'{NEEDED[module]}'" for module in missing))
            return RaybenchError(
                f"Cannot train on {node_name()}: it lacks {' and '.join(missing)}.",
                f"Run `pip install {packages}` there, in the environment that Ray runs in.",
            )
        self.nursery = Nursery()
        return Host(node_name(), self.nursery.address, machine.platform(use_gpus=use_gpus))

    def stay(self) -> None:
        """Never returns, so that the call fails as soon as this actor or its node is lost."""
        threading.Event().wait()
