"""One sweep from its line-up to its verdicts, with its state kept in the lake throughout."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass

from raybench.analysis.fields import Json
from raybench.analysis.verdicts import SweepContext
from raybench.engine.driver import Driver
from raybench.engine.provenance import record_sweep
from raybench.engine.store import Store
from raybench.engine.verdicts import write_verdicts
from raybench.errors import RaybenchError
from raybench.execution.workers import Workers
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.inputs.options import Options
from raybench.lake import Lake
from raybench.report.progress import Status

HEARTBEAT_SECONDS = 10.0
STATUS_SECONDS = 0.25

Watcher = Callable[[Status | str], None]
"""Told of progress, and of notes for the user."""


@dataclass(frozen=True)
class Order:
    """All that a sweep needs, as plain data."""

    planned: Planned
    options: Options
    command: str


@dataclass(frozen=True)
class Completed:
    sweep_id: str
    documents: list[Json]
    status: Status


def open_store(planned: Planned, lake: Lake) -> Store:
    sweep_id = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"
    return Store(lake, sweep_id, [entry for entry in planned if isinstance(entry, PlannedComparison)])


def conduct(order: Order, lake: Lake, workers: Workers, watcher: Watcher) -> Completed:
    platform, design = workers.platform(), order.options.design()
    store = open_store(order.planned, lake)
    record_sweep(store, order.planned, design, order.command, platform.device)
    driver = Driver(order.planned, order.options, store, workers, platform)
    pulse = _Pulse(driver, store, watcher)
    try:
        decisions = driver.run(pulse.beat)
        workers.close()
        context = SweepContext(store.sweep_id, design, order.command, frozenset(order.options.allow))
        documents = write_verdicts(order.planned, decisions, lake, context, pulse.beat)
    except BaseException as error:
        with suppress(RaybenchError, OSError):
            pulse.record("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        raise
    status = pulse.record("finished")
    if status.trained:
        try:
            lake.compact(store.sweep_id)
        except (RaybenchError, OSError) as error:
            watcher(f"The sweep's files were not merged, which loses nothing: {error}")
    return Completed(store.sweep_id, documents, status)


class _Pulse:
    """Keeps the watcher up to date, and the lake too, for `raybench status`."""

    def __init__(self, driver: Driver, store: Store, watcher: Watcher) -> None:
        self._driver = driver
        self._store = store
        self._watcher = watcher
        self._next_status = self._next_record = 0.0

    def beat(self) -> None:
        if time.monotonic() >= self._next_record:
            self.record("running")
        elif time.monotonic() >= self._next_status:
            self._tell()

    def record(self, state: str) -> Status:
        status = self._tell()
        self._store.append("progress", [{"state": state, **asdict(status)}])
        self._next_record = time.monotonic() + HEARTBEAT_SECONDS
        return status

    def _tell(self) -> Status:
        tally = self._driver.tally
        while tally.notes:
            self._watcher(tally.notes.pop(0))
        status = tally.status(self._driver.is_open)
        self._watcher(status)
        self._next_status = time.monotonic() + STATUS_SECONDS
        return status
