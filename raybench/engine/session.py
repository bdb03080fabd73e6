"""Runs one sweep from its planned comparisons to its verdicts, with its state kept in the lake throughout."""

import json
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field

from raybench.analysis.fields import Json
from raybench.analysis.verdicts import SweepContext
from raybench.engine.budget import Budget
from raybench.engine.budgeted_driver import BudgetedDriver
from raybench.engine.checkpoints import CheckpointingExecutor
from raybench.engine.driver import Driver
from raybench.engine.log import SweepLog
from raybench.engine.progress import ProgressTracker
from raybench.engine.provenance import record_sweep
from raybench.engine.store import Store
from raybench.engine.verdicts import write_verdicts
from raybench.errors import RaybenchError
from raybench.execution.executor import Executor
from raybench.inputs.comparisons import Planned
from raybench.inputs.options import Options
from raybench.lake import Lake
from raybench.protocol.errand import Errand
from raybench.report.progress import Status

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0
STATUS_SECONDS = 0.25

Watcher = Callable[[Status | str], None]
"""A function that is told of progress, and of notes for the user. A note is a warning unless it is `Info`."""


def _new_sweep_id() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"


@dataclass(frozen=True)
class SweepRequest:
    """All that a sweep needs, as plain data."""

    planned: Planned
    options: Options
    command: str
    trial_for_each_run: bool = False
    """Whether each tuning run is a Tune trial of its own, as callbacks need."""
    sweep_id: str = field(default_factory=_new_sweep_id)


@dataclass(frozen=True)
class Completed:
    """The verdict documents of a sweep that ran to its end."""

    sweep_id: str
    documents: list[Json]
    status: Status


def run_sweep(
    request: SweepRequest, lake: Lake, executor: Executor, watcher: Watcher, errand: Errand | None = None
) -> Completed:
    """Decide every planned comparison and store its verdict. The executor is closed when training ends.

    With an `errand`, the sweep trains only what that asks for, and gives no verdict.
    """
    lake.create()
    with SweepLog(lake, request.sweep_id, verbose=request.options.verbose) as sweep_log, ExitStack() as stack:
        log.info("Sweep %s: %s", request.sweep_id, request.command)
        platform, design = executor.platform(), request.options.design()
        log.info("Training on %s with torch %s", platform.device, platform.torch_minor)
        for note in executor.notes():
            watcher(note)
        store = Store(lake, request.sweep_id, request.planned)
        executor = saving = stack.enter_context(
            CheckpointingExecutor(executor, lake, request.options, store.runs)
        )
        budget = Budget(request.planned, request.options, store)
        parts = request.planned, request.options, store, executor
        if budget.applies and not errand:
            driver: Driver = BudgetedDriver(*parts, budget, trial_for_each_run=request.trial_for_each_run)
        else:
            driver = Driver(*parts, trial_for_each_run=request.trial_for_each_run, campaign=errand)
        record_sweep(store, request.planned, design, request.command, platform.device)
        saving.begin(driver.progress.note)
        heartbeat = _Heartbeat(driver.progress, store, sweep_log, watcher)
        try:
            decisions = driver.run(heartbeat.beat)
            store.flush()
            executor.close()
            spending = budget.report(request.planned) if budget.applies else None
            allow = frozenset(request.options.allow)
            tags = request.options.tags()
            context = SweepContext(store.sweep_id, design, request.command, allow, spending, tags)
            documents = write_verdicts(
                [] if errand else request.planned, decisions, lake, context, heartbeat.beat
            )
        except BaseException as error:
            with suppress(RaybenchError, OSError):
                heartbeat.record("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
                store.outputs.publish_unfinished()
            raise
        status = heartbeat.record("finished")
        if status.trained:
            try:
                lake.compact(store.sweep_id)
            except (RaybenchError, OSError) as error:
                watcher(f"The sweep's files were not merged, which loses nothing: {error}")
    return Completed(store.sweep_id, documents, status)


class _Heartbeat:
    """Keeps the watcher up to date, and the lake too, for `raybench status`."""

    def __init__(
        self, progress: ProgressTracker, store: Store, sweep_log: SweepLog, watcher: Watcher
    ) -> None:
        self._progress = progress
        self._store = store
        self._log = sweep_log
        self._watcher = watcher
        self._next_status = self._next_record = 0.0

    def beat(self) -> None:
        self._store.flush(if_due=True)
        if time.monotonic() >= self._next_record:
            self.record("running")
            self._log.sync()
        elif time.monotonic() >= self._next_status:
            self._tell(self._progress.status())

    def record(self, state: str) -> Status:
        status = self._progress.status()
        # The lake comes first, because after SIGHUP there may be no terminal to write to.
        self._store.flush()
        self._store.append(
            "progress", [{"state": state, **asdict(status), "running": json.dumps(self._progress.running())}]
        )
        self._next_record = time.monotonic() + HEARTBEAT_SECONDS
        if state != "running":
            log.info("The sweep is %s: %s", state, status)
        self._tell(status)
        return status

    def _tell(self, status: Status) -> None:
        while self._progress.notes:
            self._watcher(self._progress.notes.pop(0))
        self._watcher(status)
        self._next_status = time.monotonic() + STATUS_SECONDS
