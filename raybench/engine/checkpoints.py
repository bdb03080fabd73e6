"""Has the runs of the reference loop saved as they train, and carries their checkpoints to and from the lake.

The executor leaves each run's latest checkpoint in a temporary folder of this machine, and resumes a run
that has one there. A thread copies between that folder and the lake, so the sweep never waits for a copy.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from queue import Empty, SimpleQueue

from raybench.errors import RaybenchError
from raybench.execution.executor import Executor, Place, Update
from raybench.execution.process_group import ProcessGroup
from raybench.execution.ray.addresses import find_token
from raybench.inputs.options import Options
from raybench.jobs import REFERENCE, Cancelled, CheckpointNews, CheckpointPlan, Failure, Job, RunResult, Train
from raybench.lake import Lake
from raybench.lake.checkpoints import LakeCheckpoints, stored_checkpoints
from raybench.plugins.environment import users_key
from raybench.protocol.comparison import Platform

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 120.0
POLL_SECONDS = 0.1
KEY_VARIABLE = "RAYBENCH_CHECKPOINT_KEY"


def signing_keys(on_cluster: bool) -> list[bytes]:
    """Return the user's key, and the cluster's token, whose holder can run code there anyway."""
    token = find_token() if on_cluster else None
    return [os.fsencode(key) for key in (os.environ.get(KEY_VARIABLE) or users_key(), token) if key]


@dataclass
class _Held:
    """A job that waits for its checkpoints to come from the lake."""

    job: Train
    fetched: threading.Event = field(default_factory=threading.Event)
    cancelled: bool = False


class CheckpointingExecutor:
    """An `Executor` that adds checkpoints to another. A problem with one is a warning, and stops nothing."""

    def __init__(self, inner: Executor, lake: Lake, options: Options, finished: Container[str]) -> None:
        """`finished` holds the runs that the lake has stored, and is kept up to date by the caller."""
        self._inner, self._lake, self._options, self._finished = inner, lake, options, finished
        self._seconds = DEFAULT_SECONDS if options.checkpoint_every is None else options.checkpoint_every
        self._tell_user: Callable[[str], None] = log.warning
        self._warned: set[str] = set()
        self._in_lake = set(stored_checkpoints(lake))
        self._held: list[_Held] = []
        self._training: dict[str, tuple[int, int] | None] = {}
        """For each run in training, the inode and the time of the file that the lake last got."""
        self._ended: set[str] = set()
        """The runs whose checkpoints go once their results are stored."""
        self._chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="checkpoints", daemon=True)

    def begin(self, warn: Callable[[str], None]) -> None:
        """Send warnings to `warn` from now on, and delete what earlier sweeps have left."""
        self._tell_user = warn
        if self._in_lake:
            self._later(lambda: self._files.delete_leftovers(self._finished))

    def __enter__(self) -> "CheckpointingExecutor":
        return self

    def __exit__(self, *_: object) -> None:
        """Let the latest checkpoints reach the lake, even after Ctrl-C. A second Ctrl-C skips that."""
        self._forget_stored()
        try:
            if self._thread.is_alive():
                self._chores.put(None)
                self._thread.join()
        finally:
            if "_group" in vars(self):
                self._group.close()

    @property
    def slots(self) -> int:
        return self._inner.slots

    def platform(self) -> Platform:
        return self._inner.platform()

    def notes(self) -> list[str]:
        return self._inner.notes()

    def expect(self, jobs: int) -> None:
        self._inner.expect(jobs)

    def close(self) -> None:
        self._inner.close()

    def submit(self, job: Job) -> None:
        if not (self._seconds and isinstance(job, Train) and job.kernel == REFERENCE and not job.arm.trainer):
            self._inner.submit(job)
            return
        may_stretch = self._options.checkpoint_every is None
        job = replace(job, checkpoints=CheckpointPlan(str(self._folder), self._seconds, may_stretch))
        run_ids = [spec.run_id for spec in job.runs]
        self._training |= dict.fromkeys(set(run_ids) - self._training.keys())
        # An error might come of the checkpoint, so the second attempt starts afresh. A crash does not.
        if job.after_failure and job.after_failure.kind == "error":
            self._hold(job, [partial(self._delete, run_id) for run_id in run_ids])
        elif wanted := self._in_lake.intersection(run_ids):
            self._hold(job, [partial(self._fetch, run_id) for run_id in wanted])
        else:
            self._inner.submit(job)

    def wait(self, timeout: float | None = None) -> list[Update]:
        self._forget_stored()
        for held in [held for held in self._held if held.cancelled or held.fetched.is_set()]:
            self._held.remove(held)
            if held.cancelled:
                return [Update(held.job, Place("", (), ""), (), Cancelled())]
            self._inner.submit(held.job)
        updates = self._inner.wait(0 if self._held else timeout)
        if self._held and not updates:
            time.sleep(POLL_SECONDS)
        for update in updates:
            if isinstance(update.job, Train):
                self._hear(update.job, update)
        return updates

    def cancel(self, unwanted: Callable[[Job], bool]) -> None:
        for held in self._held:
            held.cancelled |= unwanted(held.job)
        self._inner.cancel(unwanted)

    def _hear(self, job: Train, update: Update) -> None:
        for event in update.events:
            if isinstance(event, CheckpointNews):
                self._later(lambda: None)  # This wakes the thread, which uploads what is new.
            elif isinstance(event, RunResult) and job.checkpoints:
                self._ended.add(event.run_id)
        seconds = sum(event.seconds for event in update.events if isinstance(event, RunResult))
        if job.kernel != REFERENCE and 0 < self._seconds < seconds:
            self._warn("Runs in lanes have no checkpoints. --engine reference gives them some.")
        if not (job.checkpoints and isinstance(failure := update.result, Failure)):
            return
        # A run that passed its time-out must not get further with each sweep.
        if failure.run_id and (job.after_failure or failure.kind == "timeout"):
            self._forget(failure.run_id)

    def _forget_stored(self) -> None:
        for run_id in [run_id for run_id in self._ended if run_id in self._finished]:
            self._ended.remove(run_id)
            self._forget(run_id)

    def _forget(self, run_id: str) -> None:
        self._training.pop(run_id, None)
        if self._thread.is_alive():
            self._later(partial(self._delete, run_id))

    def _hold(self, job: Train, chores: list[Callable[[], object]]) -> None:
        self._held.append(held := _Held(job))
        for chore in (*chores, held.fetched.set):
            self._later(chore)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._tell_user(text)

    @cached_property
    def _group(self) -> ProcessGroup:
        """Its folder is deleted even if this process is killed."""
        return ProcessGroup()

    @property
    def _folder(self) -> Path:
        return self._group.folder

    # The thread, which starts when it is first needed.

    def _later(self, chore: Callable[[], object]) -> None:
        self._chores.put(chore)
        if self._thread.ident is None:
            self._thread.start()

    @cached_property
    def _files(self) -> LakeCheckpoints:
        on_cluster = self._options.settings(keep_ray=False).cluster_address is not None
        return LakeCheckpoints(self._lake, signing_keys(on_cluster))

    def _work(self) -> None:
        is_open = True
        while is_open:
            with suppress(Empty):
                while chore := self._chores.get(timeout=POLL_SECONDS):
                    self._try(chore)
                    if self._chores.empty():
                        break
                else:
                    is_open = False
            for run_id in list(self._training):
                self._try(partial(self._upload_if_new, run_id))

    def _try(self, chore: Callable[[], object]) -> None:
        try:
            chore()
        except (OSError, RaybenchError) as error:
            self._warn(f"A checkpoint in the lake was not kept up to date: {str(error).splitlines()[0]}")

    def _upload_if_new(self, run_id: str) -> None:
        with suppress(FileNotFoundError):
            version = _version_of(self._folder / run_id)
            if self._training.get(run_id, version) != version:
                self._training[run_id] = version
                self._in_lake.add(run_id)
                self._files.put(run_id, self._folder / run_id)
                log.info("The lake has the latest checkpoint of run %.8s", run_id)

    def _fetch(self, run_id: str) -> None:
        file = self._folder / run_id
        with suppress(FileNotFoundError):
            if file.exists():
                return
            if self._files.get(run_id, file):
                self._training[run_id] = _version_of(file)
            else:
                self._warn(
                    "A run starts again, since its checkpoint is damaged or was signed with another key. "
                    f"To resume on another machine, give both the same {KEY_VARIABLE}."
                )

    def _delete(self, run_id: str) -> None:
        (self._folder / run_id).unlink(missing_ok=True)
        if run_id in self._in_lake:
            self._in_lake.remove(run_id)
            self._files.delete(run_id)


def _version_of(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns
