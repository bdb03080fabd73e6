"""The dispatcher's records of its slots and of the jobs that it was given."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raybench.execution.ray.messages import Submit
from raybench.execution.ray.trial import Device
from raybench.execution.sandbox.client import reuse_key
from raybench.jobs import Job, Train, job_label


@dataclass(eq=False)
class Assignment:
    """A submitted job on its way through the slots."""

    submit: Submit
    job: Job
    """The job, less the runs that have ended."""
    fork_server: str | None = None
    """Where it is running. This is None until it has been sent to a worker."""
    worker: str | None = None
    """The worker that has taken it, which alone can be lost through its fault."""
    deliveries: dict[str, Any] = field(default_factory=dict)
    """For each node that it was about to start on, the copying of its checkpoints there, if it has any."""
    losses: int = 0
    cancelled: bool = False

    @property
    def is_tuning(self) -> bool:
        return isinstance(self.job, Train) and self.job.phase == "tune"

    def __str__(self) -> str:
        return f"job {self.submit.ticket} ({job_label(self.job)})"


@dataclass(eq=False)
class Slot:
    """The place of one job at a time. A succession of Tune trials holds its device, on one warm actor."""

    trial_id: str | None = None
    """Its present trial. This is None until Tune has asked for the next."""
    standby: bool = True
    """Whether that trial only holds the device, and has no tuning job of its own."""
    device: Device | None = None
    """Where that trial is. This is None until it has checked in."""
    ordered: bool = False
    """Whether that trial has been given its order."""
    assignment: Assignment | None = None
    pool_worker: Any = None
    pool_node: str | None = None
    last_key: str | None = None
    """The reuse key of its last job, whose child process is probably still warm."""
    since: float = field(default_factory=time.monotonic)
    """When its trial was made, or its last job began or ended."""

    def __str__(self) -> str:
        seconds = f"for {time.monotonic() - self.since:.0f} s"
        if self.device is None:
            return f"trial {self.trial_id} waiting for a device or an actor {seconds}"
        return f"{self.assignment or 'idle'} on {self.device} {seconds}"


def best_slot(idle: Sequence[Slot], everyone: Iterable[Slot], job: Job) -> Slot:
    """Choose the slot on the least busy GPU, then one whose child is warm, and then the longest idle."""
    busy = Counter(slot.device for slot in everyone if slot.assignment and slot.device and slot.device.gpus)
    key = reuse_key(job)
    return min(idle, key=lambda slot: (slot.device and busy[slot.device], slot.last_key != key, slot.since))
