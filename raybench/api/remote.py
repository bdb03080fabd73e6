"""Runs a sweep for an `http://` address: it is planned here, and run on the cluster's head."""

import pickle
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from raybench.api.result import DryRun, SweepResult
from raybench.engine.dry_run import dry_run
from raybench.engine.log import local_logs_folder
from raybench.engine.session import SweepRequest, Watcher, run_sweep
from raybench.execution import staging
from raybench.execution.executor import Info
from raybench.execution.ray import jobs_api
from raybench.execution.ray.executor import RayExecutor
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.inputs.comparisons import PlannedComparison
from raybench.lake import Lake
from raybench.lake.lake import chosen_location
from raybench.report.progress import Status

FILES = Path("files")


def sweep_on_head(url: str, request: SweepRequest, watcher: Watcher) -> SweepResult | DryRun:
    location = chosen_location(request.options.lake)
    if "://" in location:
        location = Lake(location).location
    files = {
        str(copy): original
        for entry in request.planned
        if isinstance(entry, PlannedComparison)
        for plugin in (entry.track, *(part for arm in entry.arms for part in arm.parts))
        for copy, original in staging.copies(plugin.code, FILES).items()
    }
    answer: dict[str, Any] = {}
    with closing(jobs_api.run_on_head(url, __name__, pickle.dumps((request, location)), files)) as news:
        for kind, value in news:
            if kind == "answer":
                answer = value
            else:
                watcher(Status(**value) if kind == "status" else Info(value) if kind == "info" else value)
    if request.options.dry_run:
        return DryRun(answer)
    lake, status = Lake(answer["lake"]), Status(**answer["status"])
    return SweepResult(answer["documents"], lake, answer["sweep_id"], status, request.options.fail_unless)


def _moved(entry: PlannedComparison) -> PlannedComparison:
    """Return the comparison with its track and every arm reading the files that were sent to the head."""
    root = FILES.resolve()
    parts = tuple(part._replace(rest=staging.moved_arm(part.rest, root)) for part in entry.plan.parts)
    return replace(
        entry,
        track=staging.moved(entry.track, root),
        baseline=staging.moved_arm(entry.baseline, root),
        idea=staging.moved_arm(entry.idea, root),
        plan=replace(entry.plan, parts=parts),
    )


def _on_head(payload: bytes, tell: Callable[[Any], None]) -> None:
    request, location = pickle.loads(payload)
    planned = [_moved(entry) if isinstance(entry, PlannedComparison) else entry for entry in request.planned]
    # The job's own folder is deleted with it, so a relative path starts at the home folder.
    lake = Lake(location if "://" in location else Path.home() / Path(location).expanduser())
    settings = replace(request.options.settings(keep_ray=False), cluster=True, address=None)
    last: Status | None = None

    def watcher(news: Status | str) -> None:
        nonlocal last
        if isinstance(news, str):
            tell(("info" if isinstance(news, Info) else "note", news))
        elif (counts := replace(news, seconds_left=None)) != last:
            last = counts
            tell(("status", asdict(news)))

    with RayExecutor(settings, ForkServer) as executor:
        if request.options.dry_run:
            tell(("answer", dry_run(planned, request.options, lake, executor.platform())))
            return
        lake.check_writable()
        if "://" not in lake.location:
            watcher(
                f"The lake is on the cluster's head, at {lake.location}. Use --lake s3://… to read it here."
            )
        executor.use_loggers(request.options.log_to, local_logs_folder(lake) / request.sweep_id)
        completed = run_sweep(replace(request, planned=planned), lake, executor, watcher)
    tell(("answer", {**asdict(completed), "lake": lake.location}))


if __name__ == "__main__":
    jobs_api.serve(_on_head)
