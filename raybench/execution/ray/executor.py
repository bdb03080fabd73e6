"""The executor that a sweep uses. It passes jobs to the Ray driver, which is a process of its own."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from raybench.errors import InputError, RaybenchError
from raybench.execution import machine
from raybench.execution.executor import Info, Update, tickets
from raybench.execution.ray import callback_transfer
from raybench.execution.ray.addresses import host_and_port
from raybench.execution.ray.link import Link
from raybench.execution.ray.messages import (
    Cancel,
    Expect,
    FinishCallbacks,
    FinishLoggers,
    ResourceRequest,
    Submit,
    UseLoggers,
)
from raybench.execution.ray.placement import Placement
from raybench.execution.ray.shares import checked_size, embedded_node, trial_size
from raybench.execution.sandbox import client
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.jobs import Job, uses_lanes
from raybench.protocol.comparison import Platform

SMALLEST_SHARE = 0.01
LOGGER_PACKAGES = {"tensorboard": "tensorboardX", "mlflow": "mlflow", "wandb": "wandb"}


@dataclass(frozen=True)
class Settings:
    """Where a sweep runs, and with how much of the machine or the cluster."""

    cluster: bool = False
    address: str | None = None
    workers: int | None = None
    gpus_per_trial: float | None = None
    timeout: float | None = None
    keep_ray: bool = False
    """Leave the embedded Ray running, for the next sweep of this process."""
    cpus_per_trial: int | None = None
    scripts: bool = False

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"--workers is {self.workers}.", "Give 1 or more.")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise InputError(f"--timeout is {self.timeout:g}.", "Give a number of seconds above 0.")
        if self.address and self.address != "auto":
            host_and_port(self.address)
        share = self.gpus_per_trial
        if share and not (SMALLEST_SHARE <= share <= 1 or (share > 1 and float(share).is_integer())):
            raise InputError(
                f"--gpus-per-trial is {share:g}.",
                f"Give a fraction from {SMALLEST_SHARE} to 1, a whole number, or 0 to train on CPUs.",
            )

    @property
    def cluster_address(self) -> str | None:
        """Where to attach: "auto" for the cluster that this machine is part of, None for an embedded Ray."""
        if self.address:
            return self.address
        ray = sys.modules.get("ray")
        started_by_user = ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None
        if self.cluster:
            return os.environ.get("RAY_ADDRESS") or started_by_user or "auto"
        return started_by_user

    def request(self) -> ResourceRequest:
        return ResourceRequest(
            self.cluster_address, self.workers, self.gpus_per_trial, self.cpus_per_trial, self.scripts
        )


_kept: list[Link] = []


class RayExecutor:
    """Runs tuning packs as Ray Tune trials, and all other jobs on an actor pool. Ray starts on first need.

    An embedded Ray trains on this machine's fork server, which `fork_server` returns.
    """

    def __init__(self, settings: Settings, fork_server: Callable[[], ForkServer]) -> None:
        self.settings = settings
        self._fork_server = fork_server
        self._request = settings.request()
        self._local_placement: Placement | None = None
        self._link: Link | None = None
        self._outstanding: dict[int, Job] = {}
        self._expected = 0
        self._error_due = self._expects_lanes = False
        self._callbacks: Sequence[Any] = ()
        self._has_loggers = False
        self._unsent: list[object] = []

    def __enter__(self) -> "RayExecutor":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self._callbacks, self._has_loggers = (), False
            self._error_due = not isinstance(error, InputError)
        self.close()

    def use_callbacks(self, callbacks: Sequence[Any], folder: Path) -> None:
        """Show each tuning trial to these Tune callbacks, whose files go under `folder`.

        They run in the Ray driver, and `close` copies their attributes back.
        """
        self._unsent.append(callback_transfer.packed(callbacks, folder))
        self._callbacks = callbacks

    def leave_gpus_out(self) -> None:
        """Train on cores, as `--gpus-per-trial 0` does. Call this before any job is submitted."""
        if self._request.address or self.placement().hardware.gpus:
            self._request, self._local_placement = replace(self._request, gpus_per_trial=0), None
            if link := self._link:
                self._link = None
                link.close()

    def use_loggers(self, names: Sequence[str], folder: Path) -> None:
        """Show every run to Tune's loggers of these names, whose files go under `folder`."""
        for name in names:
            if not find_spec(package := LOGGER_PACKAGES[name]):
                raise InputError(
                    f"--log-to {name} needs the package {package}.", f"Run `pip install {package}`."
                )
        if names:
            self._unsent.append(UseLoggers(tuple(dict.fromkeys(names)), str(folder)))
            self._has_loggers = True

    def placement(self) -> Placement:
        """Return where the jobs train. On a cluster this waits for the first node to answer."""
        if self._request.address:
            link = self._started()
            return link.until(lambda: link.placement)
        if self._local_placement is None:
            hardware = machine.hardware(any_framework=self._request.scripts)
            size = trial_size(self._request, [embedded_node(self._request)])
            self._local_placement = Placement(hardware, self._request, size)
        return self._local_placement

    def platform(self) -> Platform:
        return self.placement().platform

    def notes(self) -> list[str]:
        if not self._request.address:
            checked_size(self._request, [embedded_node(self._request)])
        placement = self.placement()
        return [Info(placement.summary(self.slots)), *placement.warnings()]

    @property
    def slots(self) -> int:
        size = self.placement().size
        if self._link and self._link.slots is not None:
            return max(1, self._link.slots)
        slots = size.slots_in(embedded_node(self._request))
        return max(1, min(slots, self._request.workers or slots))

    def prepare(self) -> None:
        """Have Ray imported in the background, which is most of the time that starting it takes."""
        if self._link is None and not self._request.address:
            kept = _kept.pop() if _kept else None
            if kept and (kept.request != self._request or kept.error or not self.settings.keep_ray):
                kept.close()
                kept = None
            self._link = kept or Link(self._request)

    def submit(self, job: Job) -> None:
        address = None if self._request.address else self._fork_server().address
        if address and uses_lanes(job) and not self._expects_lanes:
            self._expects_lanes = True
            client.expect_lanes(address)  # Ray takes seconds to start.
        link, ticket = self._started(), next(tickets)
        self._outstanding[ticket] = job
        link.send(Submit(ticket, job, self.settings.timeout, address))

    def expect(self, jobs: int) -> None:
        if jobs != self._expected:
            self._expected = jobs
            self._started().send(Expect(jobs))

    def wait(self, timeout: float | None = None) -> list[Update]:
        link = self._link
        if link is None or not (self._outstanding or self._error_due):
            return []
        with link.changed:
            link.changed.wait_for(lambda: link.outputs or link.error, timeout)
            arrived, link.outputs = link.outputs, []
            updates = []
            for output in arrived:
                job, result = self._outstanding[output.ticket], output.result
                if result:
                    del self._outstanding[output.ticket]
                if isinstance(result, RaybenchError):
                    link.error, self._error_due = link.error or result, True
                else:
                    updates.append(Update(job, output.place, output.events, result))
            # Results come first, so that they can be stored before the error ends the sweep.
            if link.error and not updates:
                raise link.error
            return updates

    def cancel(self, unwanted: Callable[[Job], bool]) -> None:
        if chosen := frozenset(ticket for ticket, job in self._outstanding.items() if unwanted(job)):
            self._started().send(Cancel(chosen))

    def close(self) -> None:
        link, self._link = self._link, None
        if link is None:
            return
        # A cluster is shared, so its slots are always given back.
        in_use = self._request.address or self._outstanding or self._error_due or link.error
        if self.settings.keep_ray and not (in_use or _kept):
            if self._expected:
                link.send(Expect(0))
            _kept.append(link)
            return
        try:
            if self._has_loggers and not self._unsent:
                link.send(FinishLoggers())
                link.until(lambda: link.logs_finished)
            if self._callbacks and not self._unsent:
                link.send(FinishCallbacks())
                callback_transfer.restore(self._callbacks, link.until(lambda: link.callback_states))
        finally:
            link.close()
            self._outstanding.clear()

    def _started(self) -> Link:
        self.prepare()
        self._link = self._link or Link(self._request)
        self._link.begin()
        while self._unsent:
            self._link.send(self._unsent.pop())
        return self._link
