"""Helper processes that cannot outlive their owner, however the owner ends."""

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

FEWEST_FREE_BYTES = 10 << 20
LONGEST_TEMP_PATH = 20
"""Ray's sockets lie up to 85 characters below it, and a socket's path holds 107."""

# Reads process group ids until its owner says "end" or dies. It is a grandchild in a session of its own,
# so that neither Ctrl-C nor Ray's killing of a worker's children reaches it.
JANITOR = """
exec 3<&0
(
    while read -r line <&3 && [ "$line" != end ]; do group=$line; done
    [ -z "$group" ] || kill -s KILL -- "-$group"
    rm -rf "$1" || { sleep 1; rm -rf "$1"; }
) &
"""
# A process gives the janitor its own id, since its owner may die the moment after starting it.
ENLIST = 'echo $$ >&0; exec "$@" </dev/null'


class Tether:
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
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", JANITOR, "raybench-janitor", str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            bufsize=0,
            start_new_session=True,
        )
        self._janitor.wait()
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.closed = False

    def spawn(
        self, module: str, descriptor: int, output: int, env: Mapping[str, str], cwd: Path | None = None
    ) -> subprocess.Popen[bytes] | None:
        """Run a module with `descriptor` as its argument, in place of the last one. None once closed."""
        with self._lock:
            if self.closed:
                return None
            self._kill()
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", ENLIST, "sh", sys.executable, "-P", "-m", module, str(descriptor)],
                stdin=self._janitor.stdin,
                stdout=output,
                stderr=output,
                pass_fds=[descriptor],
                env={**os.environ, "PYTHONPATH": _import_path(), **env},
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
            assert self._janitor.stdin
            assert self._janitor.stdout
            with self._janitor.stdin, self._janitor.stdout:
                self._janitor.stdout.read()

    def _kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._tell("")

    def _tell(self, line: str) -> None:
        assert self._janitor.stdin
        with suppress(BrokenPipeError):
            self._janitor.stdin.write(f"{line}\n".encode())


def _import_path() -> str:
    """This process's import path, less the user's folder, whose files could hide the standard library's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = {Path.cwd(), Path(script).resolve().parent if script else None}
    entries = [str(path) for entry in sys.path if (path := Path(entry).resolve()) not in own]
    return os.pathsep.join(dict.fromkeys([*entries, str(Path(__file__).resolve().parents[2])]))
