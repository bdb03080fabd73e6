"""The fork server's process. It imports torch once, and then forks a child for each arm.

It has one thread, so forking is safe. Jobs and results pass through it as bytes, so no child inherits
anything of another idea.
"""

import os
import resource
import selectors
import signal
import socket
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple, NoReturn

from raybench import processes
from raybench.execution.clock import TICK_SECONDS, AwakeClock
from raybench.execution.gpus import nvidia_driver
from raybench.execution.sandbox import child as child_process
from raybench.execution.sandbox import wire
from raybench.execution.sandbox.wire import Broken, CancelRequest, Died, JobRequest, LanesExpected
from raybench.jobs import Cancelled

SECONDS_TO_DUMP_STACK = 1.0
SECONDS_TO_EXIT = 5.0
IDLE_BYTES = 256 << 20
"""The memory that idle children may hold, for each job that has run at the same time."""
NOTICED_BYTES = 8 << 20
"""A child's private memory is measured again once its resident size has changed by this much."""
IDLE_ON_A_GPU = 2
"""So many stay for each slot of a GPU. Each keeps a CUDA context, which costs hundreds of megabytes."""
OPEN_FILES = 10_240
"""The server needs up to seven for each slot. macOS allows no more than this."""


@dataclass(eq=False)
class Child:
    """The server's record of one child process."""

    pid: int
    pipe: Connection
    stack: int
    """The pipe into which it writes its Python stack when it crashes or is timed out."""
    request: JobRequest
    client: Connection | None = None
    deadline: float | None = None
    timed_out: bool = False
    last_answer: bytes | Cancelled | None = None
    """What its client is told once it has ended, along with all that it started."""
    idle_bytes: int = 0
    resident_bytes: int = 0
    """Its resident size when `idle_bytes` was measured."""
    killed: bool = False


class Waiting(NamedTuple):
    client: Connection
    request: JobRequest
    job: bytes


class _Forked(BaseException):
    """Carries a new child out of the server's loop."""


class Server:
    """Gives each job a child, passes its messages on, enforces its time-out and ends what it started."""

    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        self.folder = Path(listener.getsockname()).parent
        self.clock = AwakeClock()
        self.children: dict[int, Child] = {}
        self.idle: list[Child] = []
        """The least recently used comes first."""
        self.waiting: list[Waiting] = []
        self.cancelled: deque[int] = deque(maxlen=10_000)
        self.helpers: set[int] = set()
        """The processes that the server started for itself, such as the build of the native kernel."""
        self.has_lanes = False
        self.most_at_once = 1
        self.most_on_gpus: Counter[tuple[str, ...] | None] = Counter()
        """The most jobs that have run at the same time on each set of GPUs."""
        self.selector = selectors.PollSelector()
        self.selector.register(listener, selectors.EVENT_READ, self.accept)
        self.alarm, self.alarm_bell = socket.socketpair()
        self.alarm_bell.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.alarm_bell.fileno(), warn_on_full_buffer=False)
        self.selector.register(self.alarm, selectors.EVENT_READ, self.reap)

    @property
    def busy(self) -> list[Child]:
        return [child for child in self.children.values() if child.client]

    def serve(self) -> NoReturn:
        while True:
            timed = any(child.deadline for child in self.children.values())
            for key, _ in self.selector.select(TICK_SECONDS if timed else None):
                # An earlier event of this round may have closed it.
                if self.selector.get_map().get(key.fd) is key:
                    key.data()
            self.stop_overdue()
            self.start_waiting()

    def watch(self, connection: Connection, handler: Callable[[], None]) -> None:
        self.selector.register(connection, selectors.EVENT_READ, handler)

    def drop(self, connection: Connection) -> None:
        if not connection.closed:
            self.selector.unregister(connection)
            connection.close()

    def answer(self, client: Connection, answer: bytes | Died | Broken | Cancelled) -> None:
        with suppress(OSError):
            client.send(answer)
        self.drop(client)

    def accept(self) -> None:
        client = Connection(self.listener.accept()[0].detach())
        self.watch(client, partial(self.hear_client, client))

    def hear_client(self, client: Connection) -> None:
        try:
            request = client.recv()
            if isinstance(request, JobRequest):
                self.waiting.append(Waiting(client, request, client.recv_bytes()))
            elif isinstance(request, LanesExpected):
                self.import_lanes()
            else:
                self.cancel(request)
        except (EOFError, OSError):
            self.drop(client)
            for abandoned in (child for child in self.busy if child.client is client):
                abandoned.client = None
                self.end(abandoned)

    def cancel(self, request: CancelRequest) -> None:
        self.cancelled.append(request.ticket)
        for child in self.busy:
            if child.request.ticket == request.ticket and not child.last_answer:
                child.last_answer = Cancelled()
                self.end(child)

    def start_waiting(self) -> None:
        """Start each waiting job, unless it shares a device with an exclusive one that came before it.

        A job also waits until the killed children whose memory it may need are gone.
        """
        queue, self.waiting = self.waiting, []
        for entry in queue:
            client, request, _ = entry
            if client.closed:
                continue
            earlier = [child.request for child in self.busy] + [other.request for other in self.waiting]
            while request.free_memory and self.idle:
                self.end(self.idle[0])
            dying = [child.request.gpus for child in self.children.values() if child.killed]
            if request.torch and (broken := _import_torch()):
                self.answer(client, broken)
            elif request.ticket in self.cancelled:
                self.answer(client, Cancelled())
            elif (request.gpus in dying and (request.gpus or request.free_memory)) or any(
                other.gpus == request.gpus and (other.exclusive or request.exclusive) for other in earlier
            ):
                self.waiting.append(entry)
            else:
                self.start(*entry)

    def start(self, client: Connection, request: JobRequest, job: bytes) -> None:
        self.most_at_once = max(self.most_at_once, len(self.busy) + 1)
        sharing = 1 + sum(child.request.gpus == request.gpus for child in self.busy)
        self.most_on_gpus[request.gpus] = max(self.most_on_gpus[request.gpus], sharing)
        reused = None if request.fresh else self.take_idle(request)
        self.limit_idle_memory()
        child = reused or self.fork(request)
        child.request, child.client = request, client
        self.restart_clock(child)
        with suppress(OSError):
            child.pipe.send_bytes(job)

    def take_idle(self, request: JobRequest) -> Child | None:
        for child in reversed(self.idle):
            if (child.request.reuse_key, child.request.gpus) == (request.reuse_key, request.gpus):
                self.idle.remove(child)
                return child
        return None

    def limit_idle_memory(self) -> None:
        """End the oldest idle children. One is spared for each other slot that is between two jobs."""
        spared = self.most_at_once - len(self.busy) - 1
        candidates = self.idle[: max(0, len(self.idle) - spared)]
        most = IDLE_BYTES * self.most_at_once
        while candidates and sum(child.idle_bytes for child in candidates) > most:
            self.end(candidates.pop(0))

    def import_lanes(self) -> None:
        if not (self.has_lanes or _import_torch()):
            from raybench.execution.sandbox import work

            with processes.lasting_objects():
                work.warm_up_lanes(self.folder / "lanes")
            self.has_lanes, self.helpers = True, {*processes.children(os.getpid())} - self.children.keys()

    def fork(self, request: JobRequest) -> Child:
        if request.lanes:
            self.import_lanes()
        ours, theirs = Pipe()
        stack, stack_end = os.pipe()
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for key in self.selector.get_map().values():
                key.fileobj.close()  # type: ignore[union-attr]
            for sibling in self.children.values():
                os.close(sibling.stack)
            ours.close()
            raise _Forked(theirs, stack_end, request.gpus, self.folder)
        theirs.close()
        os.close(stack_end)
        os.set_blocking(stack, False)
        child = self.children[pid] = Child(pid, ours, stack, request)
        self.watch(ours, partial(self.hear_child, child))
        return child

    def restart_clock(self, child: Child) -> None:
        if child.request.timeout and not (child.timed_out or child.last_answer):
            child.deadline = self.clock() + child.request.timeout + wire.HEARTBEAT_SECONDS

    def hear_child(self, child: Child) -> None:
        try:
            message = child.pipe.recv_bytes()
        except (EOFError, OSError):
            self.drop(child.pipe)
            return
        if message == wire.HEARTBEAT:
            self.restart_clock(child)
        elif not child.client or child.last_answer:
            return
        elif message.startswith(wire.EVENT):
            with suppress(OSError):
                child.client.send(message[1:])
        elif message.startswith(wire.LAST_RESULT):
            child.last_answer, child.deadline = message[1:], self.clock() + SECONDS_TO_EXIT
        else:
            self.answer(child.client, message[1:])
            child.client = child.deadline = None
            if child.request.reuse_key and not child.timed_out:
                self.keep_idle(child)
            else:
                self.end(child)

    def keep_idle(self, child: Child) -> None:
        if abs((resident := processes.resident_bytes(child.pid)) - child.resident_bytes) > NOTICED_BYTES:
            child.resident_bytes, child.idle_bytes = resident, processes.private_bytes(child.pid)
        self.idle.append(child)
        neighbours = [other for other in self.idle if other.request.gpus == child.request.gpus]
        if len(neighbours) > self.most_idle(child.request.gpus):
            self.end(neighbours[0])

    def most_idle(self, gpus: tuple[str, ...] | None) -> int:
        if not gpus:
            return 6 + 2 * self.most_at_once
        # On a GPU that admits one process, an idle child would keep every other arm out.
        if any(gpu.exclusive for gpu in nvidia_driver().gpus):
            return 0
        return IDLE_ON_A_GPU * self.most_on_gpus[gpus]

    def end(self, child: Child) -> None:
        if child in self.idle:
            self.idle.remove(child)
        child.deadline = None
        if child.pid in self.children:
            child.killed = True
            processes.kill_tree(child.pid)

    def stop_overdue(self) -> None:
        now = self.clock()
        for child in self.children.values():
            if child.deadline and child.deadline <= now:
                if child.timed_out or child.last_answer:
                    self.end(child)
                else:
                    os.kill(child.pid, signal.SIGUSR1)
                    child.timed_out, child.deadline = True, now + SECONDS_TO_DUMP_STACK

    def reap(self) -> None:
        self.alarm.recv(4096)
        ended: list[tuple[Child, int]] = []
        with suppress(ChildProcessError):
            while (status := os.waitpid(-1, os.WNOHANG))[0]:
                self.helpers.discard(status[0])
                if child := self.children.pop(status[0], None):
                    ended.append((child, os.waitstatus_to_exitcode(status[1])))
        # What a child left running has been adopted by the server.
        for orphan in {*processes.children(os.getpid())} - self.children.keys() - self.helpers:
            processes.kill_tree(orphan)
        for child, exit_code in ended:
            self.clean_up_after(child, exit_code)

    def clean_up_after(self, child: Child, exit_code: int) -> None:
        while not child.pipe.closed and child.pipe.poll():
            self.hear_child(child)
        self.end(child)
        if child.client:
            stack = b""
            with suppress(BlockingIOError):
                stack = os.read(child.stack, 1 << 16)
            died = Died(exit_code, child.timed_out, stack.decode(errors="replace"))
            self.answer(child.client, child.last_answer or died)
        self.drop(child.pipe)
        os.close(child.stack)


@cache
def _import_torch() -> Broken | None:
    try:
        with processes.lasting_objects():
            from raybench.execution.sandbox import work

            work.warm_up()
    except Exception as error:
        return Broken(f"{type(error).__name__}: {error}")
    return None


def _end_everything(*_: object) -> NoReturn:
    processes.kill(processes.descendants(os.getpid()))
    os._exit(1)


def _raise_limit_of_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, OPEN_FILES) if hard > 0 else OPEN_FILES, hard))


def main() -> None:
    processes.adopt_orphans()
    _raise_limit_of_open_files()
    signal.signal(signal.SIGTERM, _end_everything)
    listener = socket.socket(fileno=int(sys.argv[1]))
    if not os.environ.pop(wire.FOR_SCRIPTS):
        _import_torch()
    try:
        Server(listener).serve()
    except _Forked as forked:
        pipe, stack, gpus, folder = forked.args
    try:
        child_process.serve(pipe, stack, gpus, folder)
    except BaseException:
        os.write(stack, traceback.format_exc()[-8000:].encode(errors="replace"))
        os._exit(1)


if __name__ == "__main__":
    main()
