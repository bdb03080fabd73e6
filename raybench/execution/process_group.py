"""Starts helper processes that cannot outlive their owner, however the owner ends."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from raybench.errors import RaybenchError
from raybench.processes import environment_with, kill_tree

FEWEST_FREE_BYTES = 10 << 20
LONGEST_TEMP_PATH = 16
"""Ray's sockets lie up to 89 characters below it, and a socket's path holds 107."""

# The reaper reads process group ids until its owner says "end" or dies. It is a grandchild in a session of
# its own, so that neither Ctrl-C nor Ray's killing of a worker's children reaches it. SIGTERM lets the
# group's leader end those of its descendants that have left the group.
REAPER = """
exec 3<&0
(
    while read -r line <&3 && [ "$line" != end ]; do group=$line; done
    [ -z "$group" ] || { kill -s TERM "$group" && sleep 1; kill -s KILL -- "-$group"; }
    rm -rf "$1" || { sleep 1; rm -rf "$1"; }
) &
"""
# A process gives the reaper its own id, since its owner may die the moment after starting it.
REGISTER = 'echo $$ >&0; exec "$@" </dev/null'


class ProcessGroup:
    """A private folder and one process group at a time. Both go on `close`, or when this process dies."""

    def __init__(self) -> None:
        if os.name != "posix":
            raise RaybenchError("Training needs Linux or macOS.", "On Windows, run raybench under WSL.")
        parent = tempfile.gettempdir()
        parent = parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp"
        try:
            # Ray fails obscurely, or hangs, when it cannot write its logs.
            if shutil.disk_usage(parent).free < FEWEST_FREE_BYTES:
                raise OSError(f"{parent} is full")
            self.folder = Path(tempfile.mkdtemp(prefix="rb-", dir=parent))
        except OSError as error:
            raise RaybenchError(
                f"Cannot make a temporary folder: {error}.", "Free some space, or set TMPDIR to another disk."
            ) from None
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", REAPER, "raybench-reaper", str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            bufsize=0,
            start_new_session=True,
        )
        self._reaper.wait()
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.closed = False

    def spawn(
        self, module: str, descriptor: int, output: int, env: Mapping[str, str], cwd: Path | None = None
    ) -> subprocess.Popen[bytes] | None:
        """Run a module with `descriptor` as its argument, in place of the last one, unless this is closed."""
        with self._lock:
            if self.closed:
                return None
            self._kill()
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", REGISTER, "sh", sys.executable, "-P", "-m", module, str(descriptor)],
                stdin=self._reaper.stdin,
                stdout=output,
                stderr=output,
                pass_fds=[descriptor],
                env=environment_with({"PYTHONPATH": _import_path(), **env}),
                cwd=cwd,
                start_new_session=True,
            )
            return self._process

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._kill()
            self._tell("end")
            assert self._reaper.stdin
            assert self._reaper.stdout
            with self._reaper.stdin, self._reaper.stdout:
                self._reaper.stdout.read()

    def _kill(self) -> None:
        if self._process:
            if self._process.poll() is None:
                kill_tree(self._process.pid)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._tell("")

    def _tell(self, line: str) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())


def _import_path() -> str:
    """Return this process's import path, less the user's folder, whose files could hide other modules.

    A folder that holds this very raybench keeps its place, or another that is installed would be found first.
    """
    home = Path(__file__).resolve().parents[2]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = {Path.cwd(), Path(script).resolve().parent if script else None} - {home}
    entries = [str(path) for entry in sys.path if (path := Path(entry).resolve()) not in own]
    return os.pathsep.join(dict.fromkeys([*entries, str(home)]))
