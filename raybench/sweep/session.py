"""One sweep from its line-up to its verdicts, with its state kept in the lake throughout."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass

from raybench.analysis.document import Document, verdict_row
from raybench.analysis.verdicts import SweepContext, judge, not_judged
from raybench.errors import RaybenchError
from raybench.execution.workers import Workers
from raybench.lake import Lake
from raybench.report.progress import Status
from raybench.sweep.driver import Decision, Driver, Unjudged
from raybench.sweep.lineup import Lineup, Pairing
from raybench.sweep.options import Options
from raybench.sweep.provenance import record_sweep
from raybench.sweep.store import Store

HEARTBEAT_SECONDS = 10.0
STATUS_SECONDS = 0.25

Watcher = Callable[[Status | str], None]
"""Told of progress, and of notes for the user."""


@dataclass(frozen=True)
class Order:
    """All that a sweep needs, as plain data."""

    lineup: Lineup
    options: Options
    command: str


@dataclass(frozen=True)
class Completed:
    sweep_id: str
    documents: list[Document]
    status: Status


def open_store(lineup: Lineup, lake: Lake) -> Store:
    sweep_id = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"
    return Store(lake, sweep_id, [entry for entry in lineup if isinstance(entry, Pairing)])


def conduct(order: Order, lake: Lake, workers: Workers, watcher: Watcher) -> Completed:
    platform, design = workers.platform(), order.options.design()
    store = open_store(order.lineup, lake)
    record_sweep(store, order.lineup, design, order.command, platform.device)
    driver = Driver(order.lineup, order.options, store, workers, platform)
    pulse = _Pulse(driver, store, watcher)
    try:
        decisions = driver.run(pulse.beat)
        workers.close()
        context = SweepContext(store.sweep_id, design, order.command, frozenset(order.options.allow))
        documents = []
        for document in _documents(order.lineup, decisions, lake, context):
            documents.append(document)
            # Thousands of verdicts take minutes, and a silent sweep is taken for dead.
            pulse.beat()
        store.append("verdicts", map(verdict_row, documents))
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


def _documents(
    lineup: Lineup, decisions: list[Decision], lake: Lake, context: SweepContext
) -> Iterator[Document]:
    decided = [item for item in decisions if not isinstance(item, Unjudged)]
    with closing(judge(lake, decided, context)) as judged:
        for entry, decision in zip(lineup, decisions, strict=True):
            if isinstance(decision, Unjudged):
                arm = entry.idea if isinstance(entry, Pairing) else entry.idea.name
                yield not_judged(entry.track, arm, context, **decision._asdict())
                continue
            assert isinstance(entry, Pairing)
            document = next(judged)
            caveats = [document["limitations"], entry.track.scope, *entry.track.warnings]
            yield {**document, "limitations": " ".join(filter(None, caveats))}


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
