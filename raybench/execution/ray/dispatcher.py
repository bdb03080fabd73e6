"""Decides which job runs in which slot.

Each slot always has one live Tune trial, which holds its device. A tuning job is a trial of its own. Any
other job runs on the slot's pool actor while a standby trial holds the device for it. When a trial ends, its
successor is suggested at once and inherits the warm actor, so a change of phase starts no process. Nothing
relies on that inheritance, because each trial checks in with the device that it really has.
"""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.tune.search import Searcher

from raybench.errors import RaybenchError
from raybench.execution.executor import Place
from raybench.execution.ray import messages, resources
from raybench.execution.ray.callbacks import UserCallbacks
from raybench.execution.ray.events import Events
from raybench.execution.ray.nodes import Nodes, cannot_start
from raybench.execution.ray.pool import PoolWorker, actor_on
from raybench.execution.ray.slots import Assignment, Slot, best_slot
from raybench.execution.ray.task import Task, TaskOutput
from raybench.execution.ray.trial import MAILBOX, Device, Mailbox, TrialOrder, trial_config
from raybench.execution.ray.tuner import run_experiments
from raybench.execution.sandbox import client
from raybench.execution.staging import FileStore
from raybench.jobs import Cancelled, Failure, Result, RunResult, TrackJob, Train, Trained

log = logging.getLogger(__name__)

EAGER_SLOTS = 8
"""So many are started before any job asks for them, and an autoscaler is asked to add no fewer."""
IDLE_SECONDS = 30
SECONDS_TO_START = 10
"""A tuning job whose trial has not started by then is given to another slot."""
SECONDS_TO_COMPLAIN = 15
SUMMARY_SECONDS = 60
TRIALS_IN_AN_EXPERIMENT = 5_000
"""Tune keeps about 40 KB of each finished trial, so the experiment is renewed after this many."""
FAILED_STARTS_FORGIVEN = 50
LOSSES_FORGIVEN = 10
NEVER_STARTS = re.compile("ModuleNotFoundError|ImportError|RuntimeEnvSetupError")


class Dispatcher:
    """Keeps as many slots as the jobs need, and gives them the jobs in the order submitted.

    Its own event loop and Tune's thread take turns at its state, through `_turn`.
    """

    def __init__(self, request: messages.ResourceRequest, send: Callable[[object], None]) -> None:
        self.request = request
        self.send = send
        self.events = Events()
        self.size = resources.choose_size(request)
        self.nodes = Nodes(self.events, request, self.size, send) if request.address else None
        self.files = FileStore(ray.put)
        self.slots: list[Slot] = []
        self.by_trial: dict[str, Slot] = {}
        self.without_trial: deque[Slot] = deque()
        self.queue: deque[Assignment] = deque()
        self.blockers: list[Any] = []
        self.callbacks: UserCallbacks | None = None
        self.for_callbacks: deque[object] = deque()
        self.expected = self.capacity = self.failed_starts = self.trials_made = 0
        self.surveyed = self.served = self.summarised = time.monotonic()
        self.complained = False
        self._lock = threading.Lock()
        self.mailbox = actor_on(ray.get_runtime_context().get_node_id(), Mailbox, name=MAILBOX)

    def run(
        self, receive: Callable[[], object], in_thread: Callable[[Callable[[], object]], None]
    ) -> NoReturn:
        def listen() -> NoReturn:
            while True:
                self.events.post(self.hear, receive())

        with self._turn():
            self.survey()
            self.arrived(None)
        folder = Path.cwd() / "tune"
        in_thread(lambda: run_experiments(self, self.size.bundle, folder))
        in_thread(listen)
        while True:
            handlers = self.events.take(timeout=1)
            with self._turn():
                for handler in handlers:
                    handler()
                if time.monotonic() - self.surveyed > 1:
                    self.survey()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
                self.assign()
                self.resize()
            except RaybenchError as error:
                self.send(error)

    def hear(self, message: object) -> None:
        match message:
            case messages.Submit():
                self.queue.append(Assignment(message, message.job))
            case messages.Expect():
                self.expected = message.jobs
            case messages.Cancel():
                self.cancel(message.tickets)
            case messages.UseCallbacks() | messages.FinishCallbacks():
                self.for_callbacks.append(message)

    # How many slots there are.

    def survey(self) -> None:
        now = self.surveyed = time.monotonic()
        if self.nodes or not self.capacity:
            offered = resources.slots_by_node(self.size)
            if self.capacity != (capacity := sum(offered.values())):
                log.info("Ray has room for %d trials of %s each", capacity, self.size.bundle)
            self.capacity = capacity
            self.send(messages.Capacity(min(capacity, self.request.workers or capacity)))
            if self.nodes and capacity and not self.nodes.asked:
                # The sweep needs to know the platform before it can plan any job.
                self.nodes.open(max(offered, key=offered.__getitem__))
        for slot in self.slots:
            if slot.assignment and not slot.device and now - slot.since > SECONDS_TO_START:
                slot.standby = True
                self.take_back(slot)
        if self.nodes:
            self.release_idle(now)
            self.complain_if_starved(now)
        if now - self.summarised > SUMMARY_SECONDS and (self.queue or any(s.assignment for s in self.slots)):
            self.summarised = now
            log.info("%d jobs are queued. Slots: %s", len(self.queue), "; ".join(map(str, self.slots)))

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

    def wanted(self) -> int:
        """Return how many slots to have. Those beyond the capacity are for an autoscaler to see."""
        jobs = self.expected + len(self.queue) + sum(1 for slot in self.slots if slot.assignment)
        if not self.nodes or not self.nodes.first:
            jobs = max(jobs, 1, min(self.capacity, EAGER_SLOTS))
        if jobs and 0 < self.size.gpus < 1:
            jobs = max(jobs, self.capacity)  # Fewer would all land on the first GPU.
        most = self.capacity + (max(self.capacity, EAGER_SLOTS) if self.nodes else 0)
        return min(jobs, most, self.request.workers or most)

    def resize(self) -> None:
        missing = self.wanted() - len(self.slots)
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

    def release_idle(self, now: float) -> None:
        """Give back what the sweep no longer needs, so that the cluster can shrink."""
        assert self.nodes
        spare = [s for s in reversed(self.slots) if not s.assignment and now - s.since > IDLE_SECONDS]
        released = sorted(spare, key=lambda s: s.device is not None)[
            : max(0, len(self.slots) - self.wanted())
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

    # What Tune asks and tells, on its own thread.

    @property
    def renewing(self) -> bool:
        return self.trials_made >= TRIALS_IN_AN_EXPERIMENT

    def next_trial(self, trial_id: str) -> dict[str, Any] | str | None:
        with self._lock:
            if self.renewing:
                return Searcher.FINISHED
            if not self.without_trial:
                return None
            slot = self.by_trial[trial_id] = self.without_trial.popleft()
            slot.trial_id, slot.standby, slot.since = trial_id, not slot.assignment, time.monotonic()
            self.trials_made += 1
            job = slot.assignment and slot.assignment.job
            return trial_config(job) if isinstance(job, Train) else {"standby": True}

    def is_wanted(self, trial_id: str) -> bool:
        slot = self.by_trial.get(trial_id)
        return slot is not None and not (self.renewing and slot.standby)

    def is_standby(self, trial_id: str) -> bool:
        slot = self.by_trial.get(trial_id)
        return slot is None or slot.standby

    def trial_reported(self, trial_id: str, output: TaskOutput) -> None:
        with self._turn():
            if slot := self.by_trial.get(trial_id):
                self.pass_on(slot, output)

    def trial_ended(self, trial_id: str, error: str | None) -> None:
        with self._turn():
            if (slot := self.by_trial.pop(trial_id, None)) is None:
                return
            if error:
                self.lose_trial(slot, error)
                return
            if not slot.assignment and self.queue and self.queue[0].is_tuning and not self.renewing:
                self.give(slot, self.queue.popleft())
            slot.trial_id, slot.device, slot.ordered = None, None, False
            self.without_trial.appendleft(slot)

    def experiment_ended(self, error: str | None) -> None:
        with self._turn():
            for slot in list(self.by_trial.values()):
                self.lose_trial(slot, error or "its experiment ended")
            self.trials_made = 0

    def user_callbacks(self) -> UserCallbacks | None:
        while self.for_callbacks:
            message = self.for_callbacks.popleft()
            if isinstance(message, messages.UseCallbacks):
                self.callbacks = UserCallbacks(message, self.send)
            elif self.callbacks:
                self.send(self.callbacks.finish())
                self.callbacks = None
        return self.callbacks

    def lose_trial(self, slot: Slot, error: str) -> None:
        log.warning("Lost trial %s (%s): %s", slot.trial_id, slot, error.strip().rpartition("\n")[2])
        if not slot.device:
            self.failed_to_start(error)
        self.take_back(slot, error)
        self.retire(slot)

    # Which job runs where.

    def arrived(self, arrival: tuple[str, Device] | BaseException | None) -> None:
        self.events.when_done(self.mailbox.next_arrival.remote(), self.arrived)
        if isinstance(arrival, BaseException):
            # Ray restarts the mailbox, and the trials that were waiting on it fail and are replaced.
            time.sleep(0.5)
            self.failed_to_start(arrival)
        elif arrival and (slot := self.by_trial.get(arrival[0])):
            slot.device = arrival[1]
            if slot.pool_node != slot.device.node:
                log.info("A slot is ready on %s", slot.device)
                self.replace_pool_worker(slot)
        elif arrival:
            self.mailbox.give.remote(arrival[0], "quit")

    def replace_pool_worker(self, slot: Slot) -> None:
        assert slot.device
        if slot.pool_worker:
            ray.kill(slot.pool_worker)
        slot.pool_worker, slot.pool_node = actor_on(slot.device.node, PoolWorker), slot.device.node

    def order(self, slot: Slot, order: TrialOrder) -> None:
        slot.ordered = True
        self.mailbox.give.remote(slot.trial_id, order)

    def assign(self) -> None:
        idle = []
        for slot in self.slots:
            if not slot.device or slot.ordered:
                continue
            if self.nodes and slot.device.node not in self.nodes.ready:
                self.nodes.open(slot.device.node)
            elif slot.assignment and not slot.standby:
                slot.assignment.worker = f"tune:{slot.trial_id}"
                self.order(slot, self.task_in(slot))
            elif not slot.assignment:
                self.order(slot, "hand over") if self.renewing else idle.append(slot)
        while idle and self.queue:
            assignment = self.queue.popleft()
            slot = best_slot(idle, self.slots, assignment.job)
            idle.remove(slot)
            self.give(slot, assignment)
            if assignment.is_tuning:
                self.order(slot, "hand over")
            else:
                call = slot.pool_worker.start.remote(self.task_in(slot))
                self.events.when_done(call, self.pool_answered, slot, slot.pool_worker)

    def give(self, slot: Slot, assignment: Assignment) -> None:
        slot.assignment, slot.last_key, slot.since = (
            assignment,
            client.reuse_key(assignment.job),
            time.monotonic(),
        )

    def task_in(self, slot: Slot) -> Task:
        assignment, device = slot.assignment, slot.device
        assert assignment and device
        log.debug("Starting %s on %s", assignment, device)
        job, submit = assignment.job, assignment.submit
        address = self.nodes.ready[device.node].fork_server if self.nodes else submit.fork_server
        assert address
        assignment.fork_server = address
        files = self.files.files_of(job) if self.nodes else None
        return Task(submit.ticket, job, address, device.gpus, submit.timeout, files)

    def pool_answered(self, slot: Slot, worker: Any, answer: str | TaskOutput | BaseException) -> None:
        if slot.pool_worker is not worker or not slot.assignment:
            return
        if isinstance(answer, BaseException):
            log.warning("Lost a pool actor (%s): %s", slot, answer)
            if not slot.assignment.worker:
                self.failed_to_start(answer)
            self.take_back(slot, str(answer))
            self.replace_pool_worker(slot)
            return
        if isinstance(answer, str):
            slot.assignment.worker = f"pool:{answer}"
        else:
            self.pass_on(slot, answer)
        if slot.assignment:
            self.events.when_done(worker.read.remote(), self.pool_answered, slot, worker)

    def pass_on(self, slot: Slot, output: TaskOutput) -> None:
        assignment, device = slot.assignment, slot.device
        assert assignment and assignment.worker and device
        self.failed_starts = 0
        if self.nodes and isinstance(output.result, client.ServerGone):
            host = self.nodes.ready.get(device.node)
            if host and host.fork_server == assignment.fork_server:
                self.nodes.lose(device.node, output.result.cause)
            self.take_back(slot, output.result.cause)
            return
        ended = {event.run_id for event in output.events if isinstance(event, RunResult)}
        if isinstance(job := assignment.job, Train):
            assignment.job = replace(job, runs=tuple(spec for spec in job.runs if spec.run_id not in ended))
        place = Place(device.node, device.gpus, assignment.worker)
        self.send(messages.JobOutput(assignment.submit.ticket, place, output.events, output.result))
        if output.result:
            slot.assignment, slot.since = None, time.monotonic()

    def take_back(self, slot: Slot, reason: str = "") -> None:
        """Put a slot's job back at the head of the queue, unless nothing more can come of it."""
        assignment, slot.assignment = slot.assignment, None
        if assignment is None:
            return
        began = bool(assignment.worker)
        assignment.losses += began
        assignment.worker = assignment.fork_server = None
        if assignment.cancelled:
            self.conclude(assignment, Cancelled())
        elif isinstance(assignment.job, Train) and not assignment.job.runs:
            self.conclude(assignment, Trained())
        elif began and isinstance(assignment.job, TrackJob) and assignment.job.counted:
            self.conclude(assignment, Cancelled())
        elif assignment.losses > LOSSES_FORGIVEN:
            self.conclude(assignment, Failure("crash", "Ray lost its worker each time it ran", reason))
        else:
            log.info("Queueing %s again", assignment)
            self.queue.appendleft(assignment)

    def conclude(self, assignment: Assignment, result: Result) -> None:
        self.send(messages.JobOutput(assignment.submit.ticket, Place("", (), ""), [], result))

    def cancel(self, tickets: frozenset[int]) -> None:
        for assignment in [queued for queued in self.queue if queued.submit.ticket in tickets]:
            self.queue.remove(assignment)
            self.conclude(assignment, Cancelled())
        for slot in self.slots:
            if not slot.assignment or (ticket := slot.assignment.submit.ticket) not in tickets:
                continue
            slot.assignment.cancelled = True
            if not (slot.assignment.fork_server and slot.device):
                slot.standby = True
                self.take_back(slot)
            elif self.nodes:
                self.nodes.cancel(slot.device.node, ticket)
            else:
                client.cancel(slot.assignment.fork_server, ticket)
