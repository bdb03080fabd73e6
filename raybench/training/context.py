"""What a job and its runs can use while they train: progress reports, and a folder for each run."""

import shutil
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from raybench.jobs import Progress, RunEvent, RunOutput

PROGRESS_SECONDS = 1.0
"""A run reports at most this often, so one that ends sooner reports nothing but its result."""
OUTPUT_BYTES = 20_000_000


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
    """One run's id, folder, output and progress reports."""

    def __init__(self, run_id: str = "", job: JobContext | None = None) -> None:
        self.run_id = run_id
        self._job = job or JobContext()
        self._next_report = time.monotonic() + PROGRESS_SECONDS
        self._progress: Progress | None = None
        self._unsent: list[str] = []
        self._ending: deque[str] = deque(maxlen=1000)
        self._printed = self._validations = 0

    @cached_property
    def folder(self) -> Path:
        """The run's own folder, which is made on first use."""
        if self._job.runs_folder and self.run_id:
            folder = self._kept_folder
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        temporary = tempfile.mkdtemp(prefix="raybench-run-", dir=self._job.runs_folder)
        weakref.finalize(self, shutil.rmtree, temporary, ignore_errors=True)
        return Path(temporary)

    def delete_folder(self) -> None:
        if "folder" in vars(self) or (self._job.runs_folder and self.run_id):
            shutil.rmtree(vars(self).pop("folder", None) or self._kept_folder, ignore_errors=True)

    @property
    def _kept_folder(self) -> Path:
        return Path(self._job.runs_folder or "", self.run_id)

    @property
    def has_files(self) -> bool:
        return "folder" in vars(self) and any(self.folder.iterdir())

    def send(self, event: RunEvent) -> None:
        self._job.send(event)

    @property
    def report_due(self) -> bool:
        """Whether it is time for a report. Ask first if its values are costly to read, as a GPU's are."""
        return time.monotonic() >= self._next_report

    def report(self, step: int, steps: int | None, metrics: Mapping[str, float]) -> None:
        """Say how far the run has come. Of several reports within a second, the last is sent."""
        self._progress = Progress(self.run_id, step, steps, dict(metrics))
        self.flush(due_only=True)

    def report_validation(self, points: Sequence[tuple[int, float]], steps: int) -> None:
        """Send those points of the validation curve that are new. A resumed run sends all that it has."""
        for step, value in points[self._validations :]:
            self.send(Progress(self.run_id, step, steps, {"val_metric": value}))
        self._validations = len(points)

    def output(self, text: str) -> None:
        """Keep what the run has printed. Of a very long output, the start and the end are kept."""
        self._printed += len(text)
        if self._printed <= OUTPUT_BYTES:
            self._unsent.append(text)
        else:
            self._ending.append(text[-1000:])

    def flush(self, *, due_only: bool = False) -> None:
        """Send the output and the progress that are waiting, unless `due_only` and it is too soon."""
        if due_only and not self.report_due:
            return
        if self._ending and not due_only:
            self._unsent += ["raybench: the middle of this output is left out\n", *self._ending]
            self._ending.clear()
        for event in (self._unsent and RunOutput(self.run_id, "".join(self._unsent)), self._progress):
            if event:
                self._next_report = time.monotonic() + PROGRESS_SECONDS
                self._job.send(event)
        self._unsent, self._progress = [], None
