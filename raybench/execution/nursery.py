"""Isolation: each job runs in a child forked from a process that has already imported torch."""

import socket
import subprocess
import threading
import time

from raybench.execution import requests
from raybench.execution.tether import Tether
from raybench.jobs import Job, Result

STANDARD_ERROR = 2
RESTARTS_A_MINUTE = 5

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # The order of a set of strings must be the same on every machine and in every sweep.
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    # macOS otherwise aborts a forked child that touches its system frameworks.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}


class Nursery:
    """A fork server, which starts warming up at once. Jobs sent before it is ready wait for it."""

    def __init__(self) -> None:
        self._tether = Tether()
        self.folder = self._tether.folder
        self.address = str(self.folder / "nursery")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(1024)
        threading.Thread(target=self._keep_alive, args=(self._spawn(),), name="nursery", daemon=True).start()

    def perform(self, job: Job, timeout: float | None = None) -> Result:
        """Blocks until the job ends. Several threads may call it at once."""
        return requests.perform(self.address, job, None, timeout)

    def close(self) -> None:
        self._tether.close()
        self._listener.close()

    def __enter__(self) -> "Nursery":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self) -> subprocess.Popen[bytes] | None:
        module = "raybench.execution.forkserver"
        return self._tether.spawn(module, self._listener.fileno(), STANDARD_ERROR, ENVIRONMENT)

    def _keep_alive(self, server: subprocess.Popen[bytes] | None) -> None:
        deaths: list[float] = []
        while server:
            server.wait()
            now = time.monotonic()
            deaths = [*(death for death in deaths if now - death < 60), now]
            server = self._spawn() if len(deaths) <= RESTARTS_A_MINUTE else None
        self._listener.close()
