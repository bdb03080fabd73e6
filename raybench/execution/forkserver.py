"""The nursery's process: imports torch once, then forks a child for each arm. One thread, so forks are safe.

It passes jobs and results along as bytes, so no child inherits anything of another idea.
"""

import faulthandler
import gc
import os
import pickle
import selectors
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

from raybench.execution.requests import Answer, Ended, Request, Unusable
from raybench.jobs import Failure, LanesRefused

TICK, REUSABLE, SPENT = b"t", b"r", b"s"
SECONDS_TO_DUMP_STACK = 1.0
IDLE_ON_A_GPU = 2
"""Each idle child keeps a CUDA context, which costs hundreds of megabytes."""


@dataclass(eq=False)
class Child:
    pid: int
    pipe: Connection
    stack: int
    """The pipe into which it writes its Python stack when it crashes or is timed out."""
    request: Request
    client: Connection | None = None
    deadline: float | None = None
    timed_out: bool = False

    def restart_clock(self) -> None:
        if self.request.timeout and not self.timed_out:
            self.deadline = time.monotonic() + self.request.timeout


class Server:
    def __init__(self, listener: socket.socket, broken: str | None) -> None:
        self.listener = listener
        self.broken = broken
        self.children: dict[int, Child] = {}
        self.idle: list[Child] = []
        """The least recently used first."""
        self.serving: dict[Connection, Child | None] = {}
        self.most_at_once = 1
        self.selector = selectors.PollSelector()
        self.selector.register(listener, selectors.EVENT_READ, self.accept)
        self.alarm, self.alarm_bell = socket.socketpair()
        self.alarm_bell.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.alarm_bell.fileno(), warn_on_full_buffer=False)
        self.selector.register(self.alarm, selectors.EVENT_READ, self.reap)

    def serve(self) -> NoReturn:
        while True:
            deadlines = [child.deadline for child in self.children.values() if child.deadline]
            wait = min(min(deadlines) - time.monotonic(), 3600) if deadlines else None
            for key, _ in self.selector.select(wait):
                # An earlier event of this round may have closed it.
                if self.selector.get_map().get(key.fd) is key:
                    key.data()
            self.stop_overdue()

    def watch(self, connection: Connection, handler: Callable[[], None]) -> None:
        self.selector.register(connection, selectors.EVENT_READ, handler)

    def drop(self, connection: Connection) -> None:
        if not connection.closed:
            self.selector.unregister(connection)
            connection.close()

    def accept(self) -> None:
        client = Connection(self.listener.accept()[0].detach())
        self.serving[client] = None
        self.watch(client, partial(self.hear_client, client))

    def hear_client(self, client: Connection) -> None:
        try:
            request: Request = client.recv()
            job = client.recv_bytes()
        except (EOFError, OSError):
            if abandoned := self.serving.pop(client):
                abandoned.client = None
                self.retire(abandoned)
            self.drop(client)
            return
        if self.broken:
            self.answer(client, Unusable(self.broken))
            return
        if request.make_room:
            for child in list(self.idle):
                self.retire(child)
        child = (None if request.fresh else self.take_idle(request)) or self.fork(request)
        child.request, child.client = request, client
        child.restart_clock()
        self.serving[client] = child
        self.most_at_once = max(self.most_at_once, len(self.serving))
        with suppress(OSError):
            child.pipe.send_bytes(job)

    def take_idle(self, request: Request) -> Child | None:
        for child in reversed(self.idle):
            if (child.request.family, child.request.gpus) == (request.family, request.gpus):
                self.idle.remove(child)
                return child
        return None

    def fork(self, request: Request) -> Child:
        ours, theirs = Pipe()
        stack, stack_end = os.pipe()
        pid = os.fork()
        if pid == 0:
            try:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for key in self.selector.get_map().values():
                    os.close(key.fd)
                for sibling in self.children.values():
                    os.close(sibling.stack)
                ours.close()
                _work(theirs, stack_end, request)
            except SystemExit as stop:
                os._exit(stop.code if isinstance(stop.code, int) else 1)
            except BaseException:
                os.write(stack_end, traceback.format_exc()[-8000:].encode(errors="replace"))
            finally:
                os._exit(1)
        theirs.close()
        os.close(stack_end)
        os.set_blocking(stack, False)
        child = self.children[pid] = Child(pid, ours, stack, request)
        self.watch(ours, partial(self.hear_child, child))
        return child

    def hear_child(self, child: Child) -> None:
        try:
            message = child.pipe.recv_bytes()
        except (EOFError, OSError):
            self.drop(child.pipe)
            return
        if message == TICK:
            child.restart_clock()
        elif child.client:
            self.answer(child.client, message[1:])
            child.client = child.deadline = None
            if message.startswith(REUSABLE) and child.request.family and not child.timed_out:
                self.linger(child)
            else:
                self.retire(child)

    def linger(self, child: Child) -> None:
        self.idle.append(child)
        neighbours = [other for other in self.idle if other.request.gpus == child.request.gpus]
        if len(neighbours) > (IDLE_ON_A_GPU if child.request.gpus else 6 + 2 * self.most_at_once):
            self.retire(neighbours[0])

    def retire(self, child: Child) -> None:
        if child in self.idle:
            self.idle.remove(child)
        child.deadline = None
        os.kill(child.pid, signal.SIGKILL)

    def answer(self, client: Connection, answer: Answer) -> None:
        with suppress(OSError):
            client.send(answer)
        del self.serving[client]
        self.drop(client)

    def stop_overdue(self) -> None:
        now = time.monotonic()
        for child in self.children.values():
            if child.deadline and child.deadline <= now:
                if child.timed_out:
                    self.retire(child)
                else:
                    os.kill(child.pid, signal.SIGUSR1)
                    child.timed_out, child.deadline = True, now + SECONDS_TO_DUMP_STACK

    def reap(self) -> None:
        self.alarm.recv(4096)
        while self.children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            child = self.children.pop(ended[0], None)
            if child is None:
                continue
            if child in self.idle:
                self.idle.remove(child)
            if child.client:
                stack = b""
                with suppress(BlockingIOError):
                    stack = os.read(child.stack, 1 << 16)
                code = os.waitstatus_to_exitcode(ended[1])
                self.answer(child.client, Ended(code, child.timed_out, stack.decode(errors="replace")))
            self.drop(child.pipe)
            os.close(child.stack)


def _work(pipe: Connection, stack: int, request: Request) -> NoReturn:
    """A child's life: perform jobs until the server kills it."""
    from raybench.training import work

    if request.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(request.gpus)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False, chain=True)
    streams = sys.stdout, sys.stderr
    while True:
        result = work.perform(pipe.recv(), partial(pipe.send_bytes, TICK))
        for stream in streams:
            with suppress(OSError, ValueError):
                stream.flush()
        state = SPENT if isinstance(result, Failure | LanesRefused) else REUSABLE
        pipe.send_bytes(state + pickle.dumps(result))


def main() -> NoReturn:
    # Imports make no garbage worth finding, and a child copies each page that a collection touches.
    gc.disable()
    listener = socket.socket(fileno=int(sys.argv[1]))
    broken = None
    try:
        from raybench import lanes
        from raybench.training import work

        work.warm_up()
        lanes.share_programs(Path(listener.getsockname()).with_name("programs"))
    except Exception as error:
        broken = f"{type(error).__name__}: {error}"
    gc.freeze()
    gc.enable()
    Server(listener, broken).serve()


if __name__ == "__main__":
    main()
