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
                stderr=subprocess.STDOUT,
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
        """Yield each line that the command prints, and None several times a second, until it ends.

        Both streams share one pipe, since two would lose the order that says which score came last.
        """
        assert self._process.stdout
        deadline, rest = None, b""
        with selectors.PollSelector() as selector:
            pipe = selector.register(self._process.stdout, selectors.EVENT_READ).fd
            # A process that the command left behind may hold the pipe open.
            while not self._all_closed and not (deadline and time.monotonic() > deadline):
                if selector.select(POLL_SECONDS):
                    self._all_closed = not (chunk := os.read(pipe, 1 << 16))
                    *whole, rest = (rest[-LONGEST_LINE:] + chunk).split(b"\n")
                    yield from (line.decode(errors="replace") for line in whole)
                if deadline is None and self._process.poll() is not None:
                    deadline = time.monotonic() + SECONDS_TO_DRAIN
                yield None
        if rest:
            yield rest.decode(errors="replace")
