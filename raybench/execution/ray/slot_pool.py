"""Decides how many slots a sweep has, as its jobs come and go and its cluster grows and shrinks."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray

from raybench.errors import RaybenchError
from raybench.execution.ray import messages, resources
from raybench.execution.ray.nodes import Nodes, cannot_start
from raybench.execution.ray.pool import actor_on
from raybench.execution.ray.shares import TrialSize
from raybench.execution.ray.slots import Slot
from raybench.execution.ray.trial import MAILBOX, Mailbox, TrialOrder

log = logging.getLogger(__name__)

EAGER_SLOTS = 8
"""So many are started before any job asks for them, and an autoscaler is asked to add no fewer."""
IDLE_SECONDS = 30
SECONDS_TO_COMPLAIN = 15
FAILED_STARTS_FORGIVEN = 50
NEVER_STARTS = re.compile("ModuleNotFoundError|ImportError|RuntimeEnvSetupError")


class SlotPool:
    """The slots, and the trials that hold their devices. It is used only during the dispatcher's turn."""

    def __init__(
        self,
        request: messages.ResourceRequest,
        size: TrialSize,
        nodes: Nodes | None,
        send: Callable[[object], None],
    ) -> None:
        self.request, self.size, self.nodes, self.send = request, size, nodes, send
        self.slots: list[Slot] = []
        self.by_trial: dict[str, Slot] = {}
        self.without_trial: deque[Slot] = deque()
        self.blockers: list[Any] = []
        self.capacity = self.failed_starts = 0
        self.served, self.complained = time.monotonic(), False
        self.mailbox = actor_on(ray.get_runtime_context().get_node_id(), Mailbox, name=MAILBOX)

    def order(self, slot: Slot, order: TrialOrder) -> None:
        slot.ordered = True
        self.mailbox.give.remote(slot.trial_id, order)

    def survey(self, now: float, jobs: int) -> None:
        """Count the room that Ray has. On a cluster, also give back what `jobs` do not need."""
        if self.nodes or not self.capacity:
            offered = resources.slots_by_node(self.size)
            if self.capacity != (capacity := sum(offered.values())):
                log.info("Ray has room for %d trials of %s each", capacity, self.size.bundle)
            self.capacity = capacity
            self.send(messages.Capacity(min(capacity, self.request.workers or capacity)))
            if self.nodes and capacity and not self.nodes.asked:
                # The sweep needs to know the platform before it can plan any job.
                self.nodes.open(max(offered, key=offered.__getitem__))
        if self.nodes:
            self.release_idle(now, jobs)
            self.complain_if_starved(now)

    def complain_if_starved(self, now: float) -> None:
        if not self.slots or any(slot.pool_worker for slot in self.slots):
            self.served, self.complained = now, False
        elif now - self.served > SECONDS_TO_COMPLAIN and not self.complained:
            self.complained = True
            free, total = ray.available_resources(), ray.cluster_resources()
            counts = (f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))
            log.warning(
                "No trial has started. Each needs %s, and %s and %s are free", self.size.bundle, *counts
            )
            kind = "GPU" if self.size.gpus else "CPU"
            self.send(messages.Printed(f"Waiting for a free {kind} in the cluster.\n"))

    def wanted(self, jobs: int) -> int:
        """Return how many slots to have. Those beyond the capacity are for an autoscaler to see."""
        if not self.nodes or not self.nodes.first:
            jobs = max(jobs, 1, min(self.capacity, EAGER_SLOTS))
        if jobs and 0 < self.size.gpus < 1:
            jobs = max(jobs, self.capacity)  # Fewer would all land on the first GPU.
        most = self.capacity + (max(self.capacity, EAGER_SLOTS) if self.nodes else 0)
        return min(jobs, most, self.request.workers or most)

    def resize(self, jobs: int) -> None:
        missing = self.wanted(jobs) - len(self.slots)
        if 0 < self.size.gpus < 1 and not (self.slots or self.blockers) and 0 < missing < self.capacity:
            self.blockers = resources.block_all_but(missing, self.size, self.capacity)
        for _ in range(missing):
            self.slots.append(Slot())
            self.without_trial.append(self.slots[-1])
        if self.blockers and all(
            s.pool_worker or time.monotonic() - s.since > IDLE_SECONDS for s in self.slots
        ):
            while self.blockers:
                ray.util.remove_placement_group(self.blockers.pop())

    def release_idle(self, now: float, jobs: int) -> None:
        """Give back what the sweep no longer needs, so that the cluster can shrink."""
        assert self.nodes
        spare = [s for s in reversed(self.slots) if not s.assignment and now - s.since > IDLE_SECONDS]
        released = sorted(spare, key=lambda s: s.device is not None)[
            : max(0, len(self.slots) - self.wanted(jobs))
        ]
        for slot in released:
            log.info("Giving back a slot: %s", slot)
            if slot.device:
                self.order(slot, "quit")
            self.retire(slot)
        if released:
            self.nodes.keep_only({slot.pool_node for slot in self.slots if slot.pool_node})

    def retire(self, slot: Slot) -> None:
        self.slots.remove(slot)
        self.by_trial.pop(slot.trial_id or "", None)
        if slot in self.without_trial:
            self.without_trial.remove(slot)
        if slot.pool_worker:
            ray.kill(slot.pool_worker)
            slot.pool_worker = None

    def failed_to_start(self, error: object) -> None:
        """Count a worker that died with no job. A lost node fails each of its slots once."""
        if NEVER_STARTS.search(str(error)):
            raise cannot_start("a node", error)
        self.failed_starts += 1
        if self.failed_starts > FAILED_STARTS_FORGIVEN + 2 * len(self.slots):
            raise RaybenchError(
                f"Ray's workers die as they start: {error}", "Check the nodes' memory, and Ray's logs there."
            )
