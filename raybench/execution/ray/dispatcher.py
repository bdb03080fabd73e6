"""Decides which job runs in which slot.

Each slot always has one live Tune trial, which holds its device. A tuning job is a trial of its own. Any
other job runs on the slot's pool actor while a standby trial holds the device for it. When a trial ends, its
successor is suggested at once and inherits the warm actor, so a change of phase starts no process. Nothing
relies on that inheritance, because each trial checks in with the device that it really has.
"""

import logging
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
from raybench.execution.ray.courier import Courier, folder_beside
from raybench.execution.ray.events import Events
from raybench.execution.ray.nodes import Nodes
from raybench.execution.ray.pool import PoolWorker, actor_on
from raybench.execution.ray.run_loggers import RunLoggers
from raybench.execution.ray.slot_pool import SlotPool
from raybench.execution.ray.slots import Assignment, Slot, best_slot
from raybench.execution.ray.task import Task, TaskOutput
from raybench.execution.ray.trial import Device, trial_config
from raybench.execution.ray.tuner import run_experiments
from raybench.execution.sandbox import client
from raybench.execution.staging import FileStore
from raybench.jobs import Cancelled, CheckpointNews, Failure, Result, RunResult, TrackJob, Train, Trained

log = logging.getLogger(__name__)

SECONDS_TO_START = 10
"""A tuning job whose trial has not started by then is given to another slot."""
SUMMARY_SECONDS = 60
TRIALS_IN_AN_EXPERIMENT = 5_000
"""Tune keeps about 40 KB of each finished trial, so the experiment is renewed after this many."""
LOSSES_FORGIVEN = 10


class Dispatcher:
    """Gives the slots their jobs, in the order submitted.

    Its own event loop and Tune's thread take turns at its state, through `_turn`.
    """

    def __init__(self, request: messages.ResourceRequest, send: Callable[[object], None]) -> None:
        self.send = send
        self.events = Events()
        self.size = resources.choose_size(request)
        self.nodes = Nodes(self.events, request, self.size, send) if request.address else None
        self.files = FileStore(ray.put)
        self.slot_pool = SlotPool(request, self.size, self.nodes, send)
        self.courier = Courier()
        self.loggers: RunLoggers | None = None
        self.queue: deque[Assignment] = deque()
        self.callbacks: UserCallbacks | None = None
        self.for_callbacks: deque[object] = deque()
        self.expected = self.trials_made = 0
        self.surveyed = self.summarised = time.monotonic()
        self._lock = threading.Lock()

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
                self.slot_pool.resize(self.jobs)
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
            case messages.UseLoggers():
                self.loggers = RunLoggers(message, self.send)
            case messages.FinishLoggers() if self.loggers:
                self.loggers.finish()

    def survey(self) -> None:
        now = self.surveyed = time.monotonic()
        self.slot_pool.survey(now, self.jobs)
        for slot in self.slot_pool.slots:
            if slot.assignment and not slot.device and now - slot.since > SECONDS_TO_START:
                slot.standby = True
                self.take_back(slot)
        if now - self.summarised > SUMMARY_SECONDS and (
            self.queue or any(s.assignment for s in self.slot_pool.slots)
        ):
            self.summarised = now
            log.info(
                "%d jobs are queued. Slots: %s", len(self.queue), "; ".join(map(str, self.slot_pool.slots))
            )

    @property
    def jobs(self) -> int:
        """The number of jobs that are running, queued or yet to be submitted."""
        return self.expected + len(self.queue) + sum(1 for slot in self.slot_pool.slots if slot.assignment)

    # What Tune asks and tells, on its own thread.

    @property
    def renewing(self) -> bool:
        return self.trials_made >= TRIALS_IN_AN_EXPERIMENT

    def next_trial(self, trial_id: str) -> dict[str, Any] | str | None:
        with self._lock:
            if self.renewing:
                return Searcher.FINISHED
            if not self.slot_pool.without_trial:
                return None
            slot = self.slot_pool.by_trial[trial_id] = self.slot_pool.without_trial.popleft()
            slot.trial_id, slot.standby, slot.since = trial_id, not slot.assignment, time.monotonic()
            self.trials_made += 1
            job = slot.assignment and slot.assignment.job
            return trial_config(job) if isinstance(job, Train) else {"standby": True}

    def is_wanted(self, trial_id: str) -> bool:
        slot = self.slot_pool.by_trial.get(trial_id)
        return slot is not None and not (self.renewing and slot.standby)

    def is_standby(self, trial_id: str) -> bool:
        slot = self.slot_pool.by_trial.get(trial_id)
        return slot is None or slot.standby

    def trial_reported(self, trial_id: str, output: TaskOutput) -> None:
        with self._turn():
            if slot := self.slot_pool.by_trial.get(trial_id):
                self.pass_on(slot, output)

    def trial_ended(self, trial_id: str, error: str | None) -> None:
        with self._turn():
            if (slot := self.slot_pool.by_trial.pop(trial_id, None)) is None:
                return
            if error:
                self.lose_trial(slot, error)
                return
            if not slot.assignment and self.queue and self.queue[0].is_tuning and not self.renewing:
                self.give(slot, self.queue.popleft())
            slot.trial_id, slot.device, slot.ordered = None, None, False
            self.slot_pool.without_trial.appendleft(slot)

    def experiment_ended(self, error: str | None) -> None:
        with self._turn():
            for slot in list(self.slot_pool.by_trial.values()):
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
            self.slot_pool.failed_to_start(error)
        self.take_back(slot, error)
        self.slot_pool.retire(slot)

    # Which job runs where.

    def arrived(self, arrival: tuple[str, Device] | BaseException | None) -> None:
        self.events.when_done(self.slot_pool.mailbox.next_arrival.remote(), self.arrived)
        if isinstance(arrival, BaseException):
            # Ray restarts the mailbox, and the trials that were waiting on it fail and are replaced.
            time.sleep(0.5)
            self.slot_pool.failed_to_start(arrival)
        elif arrival and (slot := self.slot_pool.by_trial.get(arrival[0])):
            slot.device = arrival[1]
            if slot.pool_node != slot.device.node:
                log.info("A slot is ready on %s", slot.device)
                self.replace_pool_worker(slot)
        elif arrival:
            self.slot_pool.mailbox.give.remote(arrival[0], "quit")

    def replace_pool_worker(self, slot: Slot) -> None:
        assert slot.device
        if slot.pool_worker:
            ray.kill(slot.pool_worker)
        slot.pool_worker, slot.pool_node = actor_on(slot.device.node, PoolWorker), slot.device.node

    def assign(self) -> None:
        idle = []
        for slot in self.slot_pool.slots:
            if not slot.device or slot.ordered:
                continue
            if self.nodes and slot.device.node not in self.nodes.ready:
                self.nodes.open(slot.device.node)
            elif slot.assignment:
                self.start(slot)
            elif self.renewing:
                self.slot_pool.order(slot, "hand over")
            else:
                idle.append(slot)
        while idle and self.queue:
            assignment = self.queue.popleft()
            slot = best_slot(idle, self.slot_pool.slots, assignment.job)
            idle.remove(slot)
            self.give(slot, assignment)
            if assignment.is_tuning:
                self.slot_pool.order(slot, "hand over")
            else:
                self.start(slot)

    def start(self, slot: Slot) -> None:
        """Send a slot's job to its worker, unless that is done or its checkpoints are yet to get there."""
        assignment = slot.assignment
        assert assignment
        if assignment.fork_server or not self.has_checkpoints(slot):
            return
        if assignment.is_tuning:
            assignment.worker = f"tune:{slot.trial_id}"
            self.slot_pool.order(slot, self.task_in(slot))
        else:
            call = slot.pool_worker.start.remote(self.task_in(slot))
            self.events.when_done(call, self.pool_answered, slot, slot.pool_worker)

    def has_checkpoints(self, slot: Slot) -> bool:
        """Return whether a slot's node has its job's checkpoints, and have them sent there if not."""
        assert slot.assignment and slot.device
        assignment, job, node = slot.assignment, slot.assignment.job, slot.device.node
        if not (self.nodes and isinstance(job, Train) and job.checkpoints):
            return True
        if node not in assignment.deliveries:
            files = [
                file for spec in job.runs if (file := Path(job.checkpoints.folder, spec.run_id)).exists()
            ]
            folder = folder_beside(self.nodes.ready[node].fork_server)
            assignment.deliveries[node] = delivery = files and self.courier.deliver(
                self.nodes.caller(node), files, folder
            )
            if delivery:
                delivery.add_done_callback(lambda _: self.events.post(lambda: None))
        return not (delivery := assignment.deliveries[node]) or delivery.done()

    def give(self, slot: Slot, assignment: Assignment) -> None:
        slot.assignment, slot.since = assignment, time.monotonic()
        slot.last_key = client.reuse_key(assignment.job)

    def task_in(self, slot: Slot) -> Task:
        assignment, device = slot.assignment, slot.device
        assert assignment and device
        log.debug("Starting %s on %s", assignment, device)
        job, submit = assignment.job, assignment.submit
        address = self.nodes.ready[device.node].fork_server if self.nodes else submit.fork_server
        assert address
        assignment.fork_server = address
        if self.nodes and isinstance(job, Train) and job.checkpoints:
            job = replace(job, checkpoints=replace(job.checkpoints, folder=str(folder_beside(address))))
        files = self.files.files_of(job) if self.nodes else None
        return Task(submit.ticket, job, address, device.gpus, submit.timeout, files)

    def pool_answered(self, slot: Slot, worker: Any, answer: str | TaskOutput | BaseException) -> None:
        if slot.pool_worker is not worker or not slot.assignment:
            return
        if isinstance(answer, BaseException):
            log.warning("Lost a pool actor (%s): %s", slot, answer)
            if not slot.assignment.worker:
                self.slot_pool.failed_to_start(answer)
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
        self.slot_pool.failed_starts = 0
        if self.nodes and isinstance(output.result, client.ServerGone):
            host = self.nodes.ready.get(device.node)
            if host and host.fork_server == assignment.fork_server:
                self.nodes.lose(device.node, output.result.cause)
            self.take_back(slot, output.result.cause)
            return
        ended = {event.run_id for event in output.events if isinstance(event, RunResult)}
        if isinstance(job := assignment.job, Train):
            self.collect_checkpoints(assignment, device, output)
            if self.loggers:
                self.loggers.hear(job, output.events, has_ended=bool(output.result))
            assignment.job = replace(job, runs=tuple(spec for spec in job.runs if spec.run_id not in ended))
        place = Place(device.node, device.gpus, assignment.worker)
        self.send(messages.JobOutput(assignment.submit.ticket, place, output.events, output.result))
        if output.result:
            slot.assignment, slot.since = None, time.monotonic()

    def collect_checkpoints(self, assignment: Assignment, device: Device, output: TaskOutput) -> None:
        job, address = assignment.job, assignment.fork_server
        for run_id in {
            e.run_id for e in output.events if isinstance(e, CheckpointNews) and e.kind == "saved"
        }:
            assert isinstance(job, Train) and job.checkpoints and address
            assignment.losses = 0  # A run that gets further is not what loses its workers.
            if self.nodes and device.node in self.nodes.ready:
                target = Path(job.checkpoints.folder, run_id)
                self.courier.collect(self.nodes.caller(device.node), folder_beside(address) / run_id, target)

    def take_back(self, slot: Slot, reason: str = "") -> None:
        """Put a slot's job back at the head of the queue, unless nothing more can come of it."""
        assignment, slot.assignment = slot.assignment, None
        if assignment is None:
            return
        began = bool(assignment.worker)
        assignment.losses += began
        assignment.worker = assignment.fork_server = None
        assignment.deliveries.clear()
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
        for slot in self.slot_pool.slots:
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
