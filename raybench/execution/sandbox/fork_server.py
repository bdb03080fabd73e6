"""Starts a fork server, and restarts it if it dies."""

import os
import socket
import subprocess
import threading
import time

from raybench.execution.process_group import ProcessGroup
from raybench.execution.sandbox.wire import FOR_SCRIPTS
from raybench.processes import THREAD_VARIABLES

STANDARD_ERROR = 2
RESTARTS_A_MINUTE = 5

ENVIRONMENT = {
    **dict.fromkeys(THREAD_VARIABLES, "1"),
    # The order of a set of strings must be the same on every machine and in every sweep.
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    # macOS otherwise aborts a forked child that touches its system frameworks.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
DEFAULTS = {
    # JAX and TensorFlow otherwise take most of a GPU at once, which slots may share.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


class ForkServer:
    """The handle of a fork server, which imports torch at once. Jobs sent before it is ready wait for it.

    Whatever its jobs print goes to the file descriptor `output`. A server for `scripts` leaves torch until a
    job needs it.
    """

    def __init__(self, output: int = STANDARD_ERROR, *, scripts: bool = False) -> None:
        self._environment = {**ENVIRONMENT, FOR_SCRIPTS: "1" * scripts}
        self._output = output
        self._group = ProcessGroup()
        self.folder = self._group.folder
        (self.folder / "runs").mkdir()
        self.address = str(self.folder / "fork-server")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(1024)
        threading.Thread(
            target=self._keep_alive, args=(self._spawn(),), name="fork-server", daemon=True
        ).start()

    def close(self) -> None:
        self._group.close()
        self._listener.close()

    def __enter__(self) -> "ForkServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn(self) -> subprocess.Popen[bytes] | None:
        module = "raybench.execution.sandbox.server"
        defaults = {name: value for name, value in DEFAULTS.items() if name not in os.environ}
        return self._group.spawn(module, self._listener.fileno(), self._output, self._environment | defaults)

    def _keep_alive(self, server: subprocess.Popen[bytes] | None) -> None:
        deaths: list[float] = []
        while server:
            server.wait()
            now = time.monotonic()
            deaths = [*(death for death in deaths if now - death < 60), now]
            server = self._spawn() if len(deaths) <= RESTARTS_A_MINUTE else None
        self._listener.close()
