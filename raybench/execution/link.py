"""The driver's line to the conductor, the process that runs Ray.

Ray reads its settings at import, takes over signals, and ends its own process when the head is lost. None of
that may happen to a user's notebook, so the driver never imports Ray.
"""

import os
import secrets
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from queue import SimpleQueue

from raybench.errors import RaybenchError
from raybench.execution.addresses import find_token
from raybench.execution.messages import Begin, Booking, Cancel, Capacity, Done, Printed
from raybench.execution.tether import Tether
from raybench.protocol.comparison import Platform

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_DEDUP_LOGS": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "OPENBLAS_NUM_THREADS": "1",
}


def sealed() -> dict[str, str]:
    """Settings under which an embedded Ray listens on loopback alone, and only to its own processes."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def authentication() -> dict[str, str]:
    """With no token, try without: a cluster that wants one then refuses, where Ray itself would abort."""
    token = find_token()
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else {"RAY_AUTH_MODE": "disabled"}


class Link:
    def __init__(self, booking: Booking) -> None:
        self.booking = booking
        self._begun = False
        self.slots: int | None = None
        self.platform: Platform | None = None
        self.error: RaybenchError | None = None
        self.done: list[Done] = []
        self.cancelled: list[Cancel] = []
        self.changed = threading.Condition()
        environment = QUIET | (authentication() if booking.address else sealed())
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._tether = Tether()
        self._log = self._tether.folder / "conductor.log"
        self._line, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self._tether.spawn(
                "raybench.execution.conductor",
                theirs.fileno(),
                log.fileno(),
                environment,
                cwd=self._tether.folder,
            )
        self.send(booking)
        for loop in (self._speak, self._listen):
            threading.Thread(target=self._run, args=(loop,), name="conductor", daemon=True).start()

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.send(Begin())

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(None)
        self._tether.close()

    def _run(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            # Otherwise the driver would wait for ever.
            self._hear(RaybenchError(f"A job or its result cannot be passed on: {error!r}.", "Report this."))

    def _speak(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._line.send(message)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._hear(self._line.recv())
        self._hear(self._lost())

    def _hear(self, message: object) -> None:
        with self.changed:
            match message:
                case Done():
                    self.done.append(message)
                case Cancel():
                    self.cancelled.append(message)
                case Capacity():
                    self.slots = message.slots
                case Platform():
                    self.platform = message
                case Printed():
                    sys.stderr.write(message.text)
                case RaybenchError():
                    self.error = self.error or message
            self.changed.notify_all()

    def _lost(self) -> RaybenchError:
        last_words = ""
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - 20_000))
            before_stack = log.read().decode(errors="replace").partition("*** StackTrace")[0]
            last_words = before_stack.strip().rpartition("\n")[2][:500]
        what = "Lost the Ray cluster" if self.booking.address else "Ray stopped"
        return RaybenchError(
            f"{what} before the sweep ended.\n{last_words}".strip(),
            ("Once the head is up again, run" if self.booking.address else "Run")
            + " the same command again: it resumes from the lake.",
        )
