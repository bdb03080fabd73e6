"""A sweep for an `http://` address: lined up here, and conducted on the cluster's head."""

import os
import pickle
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from raybench.api.result import DryRun, SweepResult
from raybench.engine.dry_run import dry_run
from raybench.engine.session import Order, Watcher, conduct, open_store
from raybench.execution import remote, shipping
from raybench.execution.nursery import Nursery
from raybench.execution.workers import Workers
from raybench.inputs.comparisons import PlannedComparison
from raybench.lake import Lake
from raybench.lake.lake import DEFAULT_LOCATION
from raybench.report.progress import Status

FILES = Path("files")


def sweep_on_head(url: str, order: Order, watcher: Watcher) -> SweepResult | DryRun:
    location = order.options.lake or os.environ.get("RAYBENCH_LAKE") or DEFAULT_LOCATION
    if "://" in location:
        location = Lake(location).location
    files = {
        str(copy): original
        for entry in order.planned
        if isinstance(entry, PlannedComparison)
        for plugin in (entry.track, *entry.baseline.parts, *entry.idea.parts)
        for copy, original in shipping.copies(plugin.code, FILES).items()
    }
    answer: dict[str, Any] = {}
    with closing(remote.run_on_head(url, __name__, pickle.dumps((order, location)), files)) as news:
        for kind, value in news:
            if kind == "answer":
                answer = value
            else:
                watcher(Status(**value) if kind == "status" else value)
    if order.options.dry_run:
        return DryRun(answer)
    lake, status = Lake(answer["lake"]), Status(**answer["status"])
    return SweepResult(answer["documents"], lake, answer["sweep_id"], status, order.options.fail_unless)


def _on_head(payload: bytes, tell: Callable[[Any], None]) -> None:
    order, location = pickle.loads(payload)
    root = FILES.resolve()
    planned = [
        replace(
            entry,
            track=shipping.moved(entry.track, root),
            baseline=shipping.moved_arm(entry.baseline, root),
            idea=shipping.moved_arm(entry.idea, root),
        )
        if isinstance(entry, PlannedComparison)
        else entry
        for entry in order.planned
    ]
    # The job's own folder is deleted with it, so a relative path starts at the home folder.
    lake = Lake(location if "://" in location else Path.home() / Path(location).expanduser())
    settings = replace(order.options.settings(keep_ray=False), cluster=True, address=None)
    last: Status | None = None

    def watcher(news: Status | str) -> None:
        nonlocal last
        if isinstance(news, str):
            tell(("note", news))
        elif (counts := replace(news, seconds_left=None)) != last:
            last = counts
            tell(("status", asdict(news)))

    with Workers(settings, Nursery) as workers:
        if order.options.dry_run:
            tell(("answer", dry_run(planned, order.options, open_store(planned, lake), workers.platform())))
            return
        lake.check_writable()
        if "://" not in lake.location:
            watcher(
                f"The lake is on the cluster's head, at {lake.location}. Use --lake s3://… to read it here."
            )
        completed = conduct(replace(order, planned=planned), lake, workers, watcher)
    tell(("answer", {**asdict(completed), "lake": lake.location}))


if __name__ == "__main__":
    remote.serve(_on_head)
