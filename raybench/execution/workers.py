"""The driver's view of Ray: submit jobs, and wait for what they give."""

import itertools
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

from raybench.errors import InputError, RaybenchError
from raybench.execution import machine
from raybench.execution.addresses import host_and_port
from raybench.execution.link import Link
from raybench.execution.messages import Booking, Cancel, Expect, Submit
from raybench.execution.nursery import Nursery
from raybench.execution.shares import default_share, slots_on
from raybench.jobs import Job, Result
from raybench.protocol.comparison import Platform

SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class Settings:
    cluster: bool = False
    address: str | None = None
    workers: int | None = None
    gpus_per_trial: float | None = None
    timeout: float | None = None
    keep_ray: bool = False
    """Leave the embedded Ray running, for the next sweep of this process."""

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


@dataclass(frozen=True)
class Finished:
    job: Job
    result: Result
    node: str
    gpus: tuple[str, ...]
    worker: str
    """`tune:<trial id>` or `pool:<actor id>`."""


_kept: list[Link] = []
_tickets = itertools.count()


class Workers:
    """Runs tuning packs as Ray Tune trials and all other jobs on an actor pool. Ray starts on first need."""

    def __init__(self, settings: Settings, nursery_factory: Callable[[], Nursery]) -> None:
        self.settings = settings
        self._nursery_factory = nursery_factory
        self._booking = Booking(settings.cluster_address, settings.workers, settings.gpus_per_trial)
        self._link: Link | None = None
        self._outstanding: dict[int, Job] = {}
        self._expected = 0
        self._error_due = False

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def platform(self) -> Platform:
        """What the workers train with. On a cluster this waits for the first node to answer."""
        if not self._booking.address:
            return machine.platform(use_gpus=self._booking.gpus_per_trial != 0)
        link = self._started()
        self._until(link, lambda: link.platform)
        assert link.platform
        return link.platform

    @property
    def slots(self) -> int:
        """How many jobs run at once. It grows when nodes join."""
        booking = self._booking
        if booking.address:
            self.platform()
        if self._link and self._link.slots is not None:
            return max(1, self._link.slots)
        gpus = machine.cuda_gpus()
        share = (
            default_share(gpus, booking.workers) if booking.gpus_per_trial is None else booking.gpus_per_trial
        )
        slots = slots_on(booking.workers or machine.cores(), gpus, share)
        return max(1, min(slots, booking.workers or slots))

    def prepare(self) -> None:
        """Have Ray imported in the background, which is most of the time that starting it takes."""
        if self._link is None and not self._booking.address:
            kept = _kept.pop() if _kept else None
            if kept and (kept.booking != self._booking or kept.error):
                kept.close()
                kept = None
            self._link = kept or Link(self._booking)

    def submit(self, job: Job) -> None:
        nursery = None if self._booking.address else self._nursery_factory().address
        link = self._started()
        ticket = next(_tickets)
        self._outstanding[ticket] = job
        link.send(Submit(ticket, job, self.settings.timeout, nursery))

    def expect(self, jobs: int) -> None:
        """Say how many jobs are yet to be submitted, so that an autoscaler can add nodes for them."""
        if jobs != self._expected:
            self._expected = jobs
            self._started().send(Expect(jobs))

    def wait(self, timeout: float | None = None) -> list[Finished]:
        """The jobs that have finished, as soon as there is one. Empty after `timeout`, or with none due."""
        link = self._link
        if link is None or not (self._outstanding or self._error_due):
            return []
        with link.changed:
            link.changed.wait_for(lambda: link.done or link.error, timeout)
            arrived, link.done = link.done, []
            finished = []
            for done in arrived:
                job = self._outstanding.pop(done.ticket)
                if isinstance(done.result, RaybenchError):
                    link.error, self._error_due = link.error or done.result, True
                else:
                    finished.append(Finished(job, done.result, done.node, done.gpus, done.worker))
            # Results come first, so that the driver can store them before it hears of the error.
            if link.error and not finished:
                raise link.error
            return finished

    def cancel(self, predicate: Callable[[Job], bool]) -> list[Job]:
        """Drop the queued jobs that match, and return them. Running ones finish as usual."""
        tickets = frozenset(ticket for ticket, job in self._outstanding.items() if predicate(job))
        if not tickets:
            return []
        link = self._started()
        link.send(Cancel(tickets))
        self._until(link, lambda: link.cancelled)
        return [self._outstanding.pop(ticket) for ticket in sorted(link.cancelled.pop().tickets)]

    def close(self) -> None:
        link, self._link = self._link, None
        if link is None:
            return
        # A cluster is shared, so its slots are always given back.
        if self.settings.keep_ray and not (self._booking.address or self._outstanding or link.error or _kept):
            if self._expected:
                link.send(Expect(0))
            _kept.append(link)
        else:
            link.close()
        self._outstanding.clear()

    def _started(self) -> Link:
        self.prepare()
        self._link = self._link or Link(self._booking)
        self._link.begin()
        return self._link

    @staticmethod
    def _until(link: Link, condition: Callable[[], object]) -> None:
        with link.changed:
            link.changed.wait_for(lambda: condition() or link.error)
            if link.error and not condition():
                raise link.error
