"""Which job runs where. Each slot is a placement group that holds one device share and two warm actors:
a pool worker and a Tune trial's. They take turns, so moving from tuning to confirmation starts no process.
"""

import pickle
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybench.errors import RaybenchError
from raybench.execution import cluster
from raybench.execution.actors import Errand, PoolWorker, Seat
from raybench.execution.events import Events
from raybench.execution.hosts import Hosts, raise_if_unable
from raybench.execution.messages import Booking, Cancel, Capacity, Done, Expect, Printed, Submit
from raybench.execution.requests import family_of
from raybench.execution.shipping import Cargo
from raybench.jobs import Failure, Train

if TYPE_CHECKING:
    from raybench.execution.conductor import DriverLine

EAGER_SLOTS = 8
"""Started before any job asks for them, and the fewest that an autoscaler is asked to add."""
IDLE_SECONDS = 30
PATIENCE_SECONDS = 15
FAILED_STARTS_FORGIVEN = 50
LOSSES_FORGIVEN = 10


@dataclass(eq=False)
class Slot:
    group: PlacementGroup
    worker: Any
    seat: Seat | None = None
    """None until Ray has found it a place."""
    warming: bool = False
    can_tune: bool = False
    answers_due: int = 0
    """From its two actors, to a roll call."""
    running: Submit | None = None
    family: str | None = None
    idle_since: float = field(default_factory=time.monotonic)


class Dispatcher:
    def __init__(self, booking: Booking, driver: "DriverLine") -> None:
        self.booking = booking
        self.driver = driver
        self.events = Events()
        self.share = cluster.choose_share(booking)
        self.hosts = (
            Hosts(self.events, self.share > 0, driver.send, self.node_lost) if booking.address else None
        )
        self.cargo = Cargo(ray.put)
        self.slots: list[Slot] = []
        self.failed_starts = 0
        self.tuning: deque[Submit] = deque()
        self.others: deque[Submit] = deque()
        self.losses: Counter[int] = Counter()
        self.expected = 0
        self.capacity = 0
        self.surveyed = self.served = time.monotonic()
        self.complained = False
        self.survey()
        self.resize()
        # Imported only now, so that the first workers start meanwhile.
        from raybench.execution.trials import Trials

        self.trials = Trials()

    def run(self) -> NoReturn:
        self.driver.in_thread(self.trials.fit)
        self.driver.in_thread(self.listen)
        while True:
            self.events.handle(timeout=1)
            if self.hosts and time.monotonic() - self.surveyed > 1:
                self.survey()
                self.release_idle()
            self.assign()
            self.resize()

    def listen(self) -> NoReturn:
        while True:
            self.events.post(self.hear, self.driver.receive())

    def hear(self, message: object) -> None:
        match message:
            case Submit():
                self.queue_of(message).append(message)
            case Expect():
                self.expected = message.jobs
            case Cancel():
                dropped = [o for o in (*self.tuning, *self.others) if o.ticket in message.tickets]
                for order in dropped:
                    self.queue_of(order).remove(order)
                self.driver.send(Cancel(frozenset(order.ticket for order in dropped)))

    def queue_of(self, order: Submit) -> deque[Submit]:
        return self.tuning if isinstance(order.job, Train) and order.job.phase == "tune" else self.others

    def survey(self) -> None:
        now = self.surveyed = time.monotonic()
        offered = cluster.slots_by_node(self.share)
        self.capacity = sum(offered.values())
        self.driver.send(Capacity(min(self.capacity, self.booking.workers or self.capacity)))
        seated = {slot.seat.node for slot in self.slots if slot.seat}
        for node in seated - offered.keys():
            self.node_lost(node)
        if self.hosts and self.capacity and not self.hosts.asked:
            # The driver needs to know the platform before it can plan any job.
            self.hosts.open(max(offered, key=offered.__getitem__))
        if seated or not self.slots:
            self.served, self.complained = now, False
        elif now - self.served > PATIENCE_SECONDS and not self.complained:
            self.complained = True
            if cluster.is_placed(self.slots[0].group):
                return
            self.driver.send(
                Printed(f"Waiting for a free {'GPU' if self.share else 'CPU'} in the cluster.\n")
            )

    def wanted(self) -> int:
        """Slots beyond the capacity stay pending: an autoscaler sees them, and new nodes fill them."""
        jobs = self.expected + len(self.tuning) + len(self.others) + sum(1 for s in self.slots if s.running)
        if not self.hosts or not self.hosts.announced:
            jobs = max(jobs, 1, min(self.capacity, EAGER_SLOTS))
        if jobs and 0 < self.share < 1:
            jobs = max(jobs, self.capacity)  # fewer would all land on the first GPU
        most = self.capacity + (max(self.capacity, EAGER_SLOTS) if self.hosts else 0)
        return min(jobs, most, self.booking.workers or most)

    def resize(self) -> None:
        missing = self.wanted() - len(self.slots)
        if missing <= 0:
            return
        if 0 < self.share < 1 and not self.slots and missing < self.capacity:
            groups = cluster.reserve_evenly(missing, self.share, self.capacity)
        else:
            groups = cluster.reserve(missing, self.share)
        for group in groups:
            worker = PoolWorker.options(  # type: ignore[attr-defined]
                num_cpus=0 if self.share else 1,
                num_gpus=self.share,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
            ).remote()
            self.slots.append(Slot(group, worker))
            self.events.when_done(worker.seat.remote(), self.seated, self.slots[-1])

    def release_idle(self) -> None:
        """Give back what the sweep no longer needs, so that the cluster can shrink."""
        assert self.hosts
        now = time.monotonic()
        spare = [s for s in reversed(self.slots) if not s.running and now - s.idle_since > IDLE_SECONDS]
        released = sorted(spare, key=lambda s: s.seat is not None)[: max(0, len(self.slots) - self.wanted())]
        for slot in released:
            self.retire(slot)
        if released:
            self.hosts.keep_only({slot.seat.node for slot in self.slots if slot.seat})

    def seated(self, slot: Slot, seat: Seat | BaseException) -> None:
        if slot not in self.slots:
            return
        raise_if_unable(seat, "a node")
        if isinstance(seat, Seat):
            slot.seat, slot.idle_since = seat, time.monotonic()
        else:
            self.failed_to_start(slot, seat)

    def warmed(self, slot: Slot, _: str, outcome: bytes | BaseException) -> None:
        raise_if_unable(outcome, "a node")
        if isinstance(outcome, bytes):
            slot.can_tune, self.failed_starts = True, 0
        else:
            self.failed_to_start(slot, outcome)

    def failed_to_start(self, slot: Slot, error: BaseException) -> None:
        """A lost node fails each of its slots once. Workers that always die must not be tried for ever."""
        self.failed_starts += 1
        if self.failed_starts > FAILED_STARTS_FORGIVEN + 2 * len(self.slots):
            raise RaybenchError(
                f"Ray's workers die as they start: {error}", "Check the nodes' memory, and Ray's logs there."
            )
        self.retire(slot)

    def assign(self) -> None:
        idle = []
        for slot in self.slots:
            if slot.seat is None or slot.running or slot.answers_due:
                continue
            if not slot.warming:
                slot.warming = True
                self.trials.start(slot.group, None, partial(self.events.post, self.warmed, slot))
            if self.hosts and slot.seat.node not in self.hosts.ready:
                self.hosts.open(slot.seat.node)
            else:
                idle.append(slot)
        while idle:
            able = [slot for slot in idle if slot.can_tune]
            queues = [queue for queue in (self.tuning if able else None, self.others) if queue]
            if not queues:
                return
            queue = min(queues, key=lambda queue: queue[0].ticket)
            order = queue.popleft()
            slot = self.best(able if queue is self.tuning else idle, family_of(order.job))
            idle.remove(slot)
            self.launch(slot, order)

    def best(self, slots: list[Slot], family: str | None) -> Slot:
        """The slot on the least busy GPU; of those, one whose child is warm; then the longest idle."""
        busy = Counter((s.seat.node, s.seat.gpus) for s in self.slots if s.running and s.seat and self.share)
        return min(
            slots, key=lambda s: (s.seat and busy[s.seat.node, s.seat.gpus], s.family != family, s.idle_since)
        )

    def launch(self, slot: Slot, order: Submit) -> None:
        assert slot.seat
        slot.running, slot.family = order, family_of(order.job)
        nursery = self.hosts.ready[slot.seat.node].nursery if self.hosts else order.nursery
        assert nursery
        files = self.cargo.files_of(order.job) if self.hosts else None
        errand = Errand(order.job, nursery, slot.seat.gpus, order.timeout, files)
        if self.queue_of(order) is self.tuning:
            self.trials.start(slot.group, errand, partial(self.events.post, self.finished, slot, "tune"))
        else:
            call = slot.worker.perform.remote(errand)
            self.events.when_done(call, self.finished, slot, "pool", slot.seat.actor)

    def finished(self, slot: Slot, kind: str, worker: str, outcome: bytes | BaseException) -> None:
        order, seat = slot.running, slot.seat
        if order is None or seat is None:
            return
        if not isinstance(outcome, bytes):
            self.losses[order.ticket] += 1
            if self.losses[order.ticket] <= LOSSES_FORGIVEN:
                self.retire(slot)
                self.call_the_roll()
                return
            outcome = pickle.dumps(Failure("crash", "Ray lost its worker each time it ran", str(outcome)))
        slot.running, slot.idle_since = None, time.monotonic()
        self.losses.pop(order.ticket, None)
        self.driver.send(Done(order.ticket, pickle.loads(outcome), seat.node, seat.gpus, f"{kind}:{worker}"))

    def call_the_roll(self) -> None:
        """Workers often die together, and an idle one's death shows only when it is next used.

        Without this, one job could be sent to each of them in turn, and be blamed for all.
        """
        for slot in self.slots:
            if slot.can_tune and not slot.running and not slot.answers_due:
                slot.answers_due = 2
                self.events.when_done(slot.worker.seat.remote(), self.answered, slot, "pool")
                self.trials.start(slot.group, None, partial(self.events.post, self.answered, slot))

    def answered(self, slot: Slot, _: str, outcome: object) -> None:
        slot.answers_due -= 1
        if isinstance(outcome, BaseException):
            self.retire(slot)

    def node_lost(self, node: str) -> None:
        for slot in [slot for slot in self.slots if slot.seat and slot.seat.node == node]:
            self.retire(slot)

    def retire(self, slot: Slot) -> None:
        """End a slot's actors and requeue its job. `resize` then asks for another slot."""
        if slot not in self.slots:
            return
        self.slots.remove(slot)
        if slot.running:
            self.queue_of(slot.running).appendleft(slot.running)
            slot.running = None
        self.trials.leave(slot.group)
        ray.util.remove_placement_group(slot.group)
