"""The program cache keeps compiled programs for reuse, since recording one costs about three runs."""

import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from raybench.lanes.compile.compiler import Program

MOST_PROGRAMS = 32


class ProgramCache:
    """The programs of one arm on one track, in memory and in a folder that a sweep's processes share."""

    shared: Path | None = None
    """A private folder that lasts as long as the fork server, where its children leave programs."""

    def __init__(self, identity: str | None) -> None:
        self._folder = self.shared / identity if self.shared and identity else None
        self._programs: list[Program] = []
        self._files: set[str] = set()

    def __iter__(self) -> Iterator[Program]:
        """Yield this process's programs, newest first, and then those that other processes have recorded."""
        yield from self._programs[::-1]
        for path in self._folder.glob("*.program") if self._folder else ():
            if path.name not in self._files:
                self._files.add(path.name)
                self._hold(program := pickle.loads(path.read_bytes()))
                yield program

    def add(self, program: Program) -> None:
        self._hold(program)
        if self._folder is None or len(self._files) >= MOST_PROGRAMS:
            return
        path = self._folder / f"{uuid.uuid4().hex}.program"
        self._files.add(path.name)
        # A full disk costs only time.
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_bytes(pickle.dumps(program))
            os.replace(path.with_suffix(".part"), path)

    def _hold(self, program: Program) -> None:
        self._programs = [*self._programs[1 - MOST_PROGRAMS :], program]
