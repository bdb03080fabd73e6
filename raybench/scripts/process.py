"""Runs a script's command, and yields what it prints, line by line."""

import os
import selectors
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from raybench import processes
from raybench.errors import InputError

FOLDER_VARIABLE = "RAYBENCH_RUN_DIR"
POLL_SECONDS = 0.2
SECONDS_TO_DRAIN = 1.0
LONGEST_LINE = 1 << 20


def kill_leftovers(folder: str) -> None:
    """Kill every process of the run that has this folder, wherever it has moved in the tree of processes."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(FOLDER_VARIABLE) == folder:
                process.kill()


class ScriptProcess:
    """A running command. Leaving its `with` block ends it, if it has not ended."""

    def __init__(self, words: Sequence[str], cwd: Path, environment: Mapping[str, str]) -> None:
        self._folder = environment[FOLDER_VARIABLE]
        self._all_closed = False
        try:
            self._process = subprocess.Popen(
                words,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{words[0]} cannot be run: {getattr(error, 'strerror', None) or error}.",
                "Install it wherever training runs, or make it executable.",
            ) from None

    def __enter__(self) -> "ScriptProcess":
        return self

    def __exit__(self, *error: object) -> None:
        if self._process.poll() is None:
            processes.kill_tree(self._process.pid)
        if not self._all_closed:
            kill_leftovers(self._folder)
        self._process.__exit__(None, None, None)

    def wait(self) -> int:
        return self._process.wait()

    def lines(self) -> Iterator[str | None]:
        """Yield each line of either stream, and None several times a second, until the command ends.

        The streams are split apart, so that a progress bar on one cannot break a line on the other.
        """
        deadline = None
        with selectors.PollSelector() as selector:
            for stream in (self._process.stdout, self._process.stderr):
                assert stream
                selector.register(stream, selectors.EVENT_READ, bytearray())
            # A process that the command left behind may hold the pipes open.
            while selector.get_map() and not (deadline and time.monotonic() > deadline):
                for key, _ in selector.select(POLL_SECONDS):
                    if not (chunk := os.read(key.fd, 1 << 16)):
                        selector.unregister(key.fileobj)
                    *whole, rest = (key.data + (chunk or b"\n" * bool(key.data))).split(b"\n")
                    key.data[:] = rest[-LONGEST_LINE:]
                    yield from (line.decode(errors="replace") for line in whole)
                if deadline is None and self._process.poll() is not None:
                    deadline = time.monotonic() + SECONDS_TO_DRAIN
                yield None
            self._all_closed = not selector.get_map()
            yield from (key.data.decode(errors="replace") for key in selector.get_map().values() if key.data)
