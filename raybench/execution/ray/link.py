"""The executor's connection to the Ray driver, which it starts.

Ray reads its settings at import, takes over signals, and ends its own process when the head is lost. None of
that may happen to a user's notebook, so the sweep's own process never starts Ray.
"""

import logging
import os
import secrets
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import TypeVar

from raybench.errors import RaybenchError
from raybench.execution.process_group import ProcessGroup
from raybench.execution.ray.addresses import find_token
from raybench.execution.ray.inventory import Inventory
from raybench.execution.ray.messages import (
    Begin,
    CallbackStates,
    Capacity,
    JobOutput,
    LogsFinished,
    Printed,
    ResourceRequest,
)
from raybench.execution.ray.placement import Placement

log = logging.getLogger(__name__)
T = TypeVar("T")

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "OPENBLAS_NUM_THREADS": "1",
}


def sealed() -> dict[str, str]:
    """Return the settings with which an embedded Ray listens on loopback alone, to its own processes."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def authentication() -> dict[str, str]:
    """Return the settings for a cluster. With no token they ask for none, since Ray would abort."""
    token = find_token()
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else {"RAY_AUTH_MODE": "disabled"}


class Link:
    """Holds what the Ray driver has said. Two threads carry the messages, so the sweep never blocks on it."""

    def __init__(self, request: ResourceRequest) -> None:
        self.request = request
        self._begun = False
        self.slots: int | None = None
        self.placement: Placement | None = None
        self.inventory: Inventory | None = None
        self.error: RaybenchError | None = None
        self.outputs: list[JobOutput] = []
        self.callback_states: CallbackStates | None = None
        self.logs_finished = False
        self.changed = threading.Condition()
        environment = QUIET | (authentication() if request.address else sealed())
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._group = ProcessGroup()
        self._log = self._group.folder / "ray-driver.log"
        self._line, theirs = Pipe()
        with theirs, self._log.open("wb") as output:
            self._group.spawn(
                "raybench.execution.ray.driver",
                theirs.fileno(),
                output.fileno(),
                environment,
                cwd=self._group.folder,
            )
        self.send(request)
        for loop in (self._speak, self._listen):
            threading.Thread(target=self._run, args=(loop,), name="ray-driver", daemon=True).start()

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.send(Begin())

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def until(self, value: Callable[[], T | None]) -> T:
        """Wait until the Ray driver has sent a value, and return it."""
        with self.changed:
            self.changed.wait_for(lambda: value() or self.error)
            if found := value():
                return found
            assert self.error
            raise self.error

    def close(self) -> None:
        self._outbox.put(None)
        self._group.close()

    def _run(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            # Otherwise the sweep would wait for ever.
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
                case JobOutput():
                    self.outputs.append(message)
                case CallbackStates():
                    self.callback_states = message
                case LogsFinished():
                    self.logs_finished = True
                case logging.LogRecord():
                    logging.getLogger(message.name).handle(message)
                case Capacity():
                    self.slots = message.slots
                case Placement():
                    self.placement = message
                case Inventory():
                    self.inventory = message
                case Printed():
                    sys.stderr.write(message.text)
                case RaybenchError():
                    self.error = self.error or message
            self.changed.notify_all()

    def _lost(self) -> RaybenchError:
        last_words = ""
        with suppress(OSError), self._log.open("rb") as output:
            output.seek(max(0, os.fstat(output.fileno()).st_size - 20_000))
            before_stack = output.read().decode(errors="replace").partition("*** StackTrace")[0]
            if not self._group.closed:
                log.error("The Ray driver ended. Its last output was:\n%s", before_stack.strip())
            last_words = before_stack.strip().rpartition("\n")[2][:500]
        what = "Lost the Ray cluster" if self.request.address else "Ray stopped"
        return RaybenchError(
            f"{what} before the sweep ended.\n{last_words}".strip(),
            ("Once the head is up again, run" if self.request.address else "Run")
            + " the same command again: it resumes from the lake.",
        )
