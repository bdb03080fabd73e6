"""The executor that needs no Ray. It describes files, and serves `raybench check` and the gate."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

from raybench.errors import InputError
from raybench.execution import machine
from raybench.execution.executor import Place, Update, tickets
from raybench.execution.sandbox import client
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.jobs import Describe, Job, runs_script
from raybench.protocol.comparison import Platform

IMPORT_SECONDS = 600.0
"""Importing one file may take this long when no time-out is given."""

_kept: list[tuple[object, ForkServer]] = []


class LocalExecutor:
    """Runs jobs on this machine's fork server, one for each core or else `slots` at a time.

    The server starts on first need, since a sweep whose results are all in the lake needs none. With `keep`
    it stays warm for the next executor of this process, as a notebook wants.
    """

    def __init__(self, timeout: float | None = None, *, keep: bool = False, slots: int | None = None) -> None:
        self.timeout = timeout
        self.slots = slots or machine.cores()
        self.on_start: Callable[[], None] = lambda: None
        """This is called when the fork server starts."""
        self._keep = keep
        self._server: ForkServer | None = None
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(self.slots)
        self._outstanding: dict[int, Job] = {}
        self._updates: SimpleQueue[tuple[int, Update | Exception]] = SimpleQueue()
        # This is all that a server inherits, and so all that a kept one must share with this executor.
        self._inherited = (os.getcwd(), dict(os.environ), list(sys.path))

    def __enter__(self) -> "LocalExecutor":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # After a mistake in the input the server is as good as new. After anything else it may be the cause.
        self._keep &= error is None or isinstance(error, InputError)
        self.close()

    def fork_server(self, *, scripts: bool = False) -> ForkServer:
        """Return the fork server, which an embedded Ray uses too."""
        with self._lock:
            if self._server is None:
                self._server = self._take_kept() or ForkServer(scripts=scripts)
                self.on_start()
            return self._server

    def platform(self) -> Platform:
        return machine.hardware().platform()

    def notes(self) -> list[str]:
        return []

    def submit(self, job: Job) -> None:
        ticket = next(tickets)
        timeout = self.timeout or (IMPORT_SECONDS if isinstance(job, Describe) else None)
        address = self.fork_server(scripts=runs_script(job)).address
        stream = client.JobStream(address, ticket, job, None, timeout)
        self._outstanding[ticket] = job
        self._threads.submit(self._follow, ticket, job, stream)

    def expect(self, jobs: int) -> None:
        """Do nothing, since one machine has no autoscaler."""

    def wait(self, timeout: float | None = None) -> list[Update]:
        try:
            ticket, update = self._updates.get(bool(self._outstanding), timeout)
        except Empty:
            return []
        if isinstance(update, Exception) or update.result:
            del self._outstanding[ticket]
        if isinstance(update, Exception):
            raise update
        return [update]

    def cancel(self, unwanted: Callable[[Job], bool]) -> None:
        for ticket, job in self._outstanding.items():
            if unwanted(job):
                client.cancel(self.fork_server().address, ticket)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        server, self._server = self._server, None
        if server and self._keep and not (_kept or self._outstanding):
            _kept.append((self._inherited, server))
        elif server:
            server.close()
        self._outstanding.clear()

    def _follow(self, ticket: int, job: Job, stream: client.JobStream) -> None:
        place = Place(socket.gethostname(), (), "local")
        try:
            result = None
            while result is None:
                events, result = stream.read()
                self._updates.put((ticket, Update(job, place, events, result)))
        except Exception as error:
            self._updates.put((ticket, error))

    def _take_kept(self) -> ForkServer | None:
        with suppress(IndexError):
            inherited, server = _kept.pop()
            if inherited == self._inherited and os.path.exists(server.address):
                return server
            server.close()
        return None
