"""What a job and its runs can use while they train: progress reports, and a folder for each run."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from raybench.jobs import Progress, RunEvent

PROGRESS_SECONDS = 1.0
"""A run reports at most this often, so one that ends sooner reports nothing but its result."""


@dataclass(frozen=True)
class JobContext:
    """The link from a job to the process that supervises it. The default link leads nowhere."""

    heartbeat: Callable[[], None] = lambda: None
    """Restarts the clock of `--timeout`. It is called as each run begins."""
    send: Callable[[RunEvent], None] = lambda event: None
    runs_folder: Path | None = None
    """The folder in which each run's own is made."""

    @contextmanager
    def run(self, run_id: str) -> Iterator["RunContext"]:
        """Begin a run. Its folder is deleted when it ends, and kept for the next attempt if it does not."""
        self.heartbeat()
        context = RunContext(run_id, self)
        yield context
        context.delete_folder()


class RunContext:
    """One run's id, folder and progress reports."""

    def __init__(self, run_id: str = "", job: JobContext | None = None) -> None:
        self.run_id = run_id
        self._job = job or JobContext()
        self._next_report = time.monotonic() + PROGRESS_SECONDS

    @cached_property
    def folder(self) -> Path:
        """The run's own folder, which is made on first use."""
        if self._job.runs_folder and self.run_id:
            folder = self._job.runs_folder / self.run_id
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        temporary = tempfile.mkdtemp(prefix="raybench-run-", dir=self._job.runs_folder)
        weakref.finalize(self, shutil.rmtree, temporary, ignore_errors=True)
        return Path(temporary)

    def delete_folder(self) -> None:
        if "folder" in vars(self):
            shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def report_due(self) -> bool:
        """Whether it is time for a report. Ask first if its values are costly to read, as a GPU's are."""
        return time.monotonic() >= self._next_report

    def report(self, step: int, steps: int | None, metrics: Mapping[str, float]) -> None:
        """Say how far the run has come."""
        self._next_report = time.monotonic() + PROGRESS_SECONDS
        self._job.send(Progress(self.run_id, step, steps, dict(metrics)))
