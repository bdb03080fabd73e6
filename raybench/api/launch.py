"""Takes a user's words to a running sweep. Every mistake that can be found without Ray is found first."""

import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from raybench.api.result import DryRun, SweepResult
from raybench.engine.dry_run import dry_run
from raybench.engine.log import local_logs_folder
from raybench.engine.replication import last_number
from raybench.engine.session import SweepRequest, run_sweep
from raybench.errors import InputError
from raybench.execution.local import LocalExecutor
from raybench.execution.ray.addresses import is_jobs_api
from raybench.execution.ray.executor import RayExecutor
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import Planned, PlannedComparison, plan_comparisons, warnings_about
from raybench.inputs.scaling import plan_scaling
from raybench.inputs.study import with_study
from raybench.lake import Lake
from raybench.report.progress import watching


def launch(
    ideas: Sequence[str], given: Mapping[str, Any], *, keep_ray: bool, callbacks: Sequence[Any] = ()
) -> SweepResult | DryRun:
    """Run a sweep of `ideas` with the options `given`. `keep_ray` leaves its processes warm for the next."""
    ideas, options = with_study(ideas, given)
    if not ideas:
        raise InputError(
            "No idea was given.", "Name one, as in `raybench sweep clip`. `raybench list` shows them."
        )
    options.check()
    design = options.design()
    # Callbacks and loggers need a Ray driver that has today's environment, and none of an earlier sweep's.
    settings = options.settings(keep_ray=keep_ray and not (callbacks or options.log_to))
    head = settings.cluster_address if is_jobs_api(settings.cluster_address) else None
    if head and callbacks:
        raise InputError(
            "Callbacks cannot be sent through the Jobs API.", "Call rb.sweep on the cluster's head."
        )
    lake = Lake(options.lake)
    if options.lake and "://" in options.lake:
        options = options.model_copy(update={"lake": lake.location})
    with ending_as_ctrl_c_does(), ExitStack() as stack:
        local = stack.enter_context(LocalExecutor(options.timeout, keep=keep_ray))
        fork_server = partial(local.fork_server, scripts=settings.scripts)
        executor = stack.enter_context(RayExecutor(settings, fork_server))
        if not options.dry_run:
            # A file that has to be described is new or edited, so there will probably be runs to train.
            local.on_start = executor.prepare
        catalog = Catalog(local, keep_going=options.keep_going)
        planned = plan_scaling(options, partial(plan_comparisons, ideas, catalog=catalog))
        if options.gpus_per_trial is None and _have_no_use_for_gpus(planned):
            options = options.model_copy(update={"gpus_per_trial": 0})
            executor.leave_gpus_out()
        if not head:
            if options.dry_run:
                return DryRun(dry_run(planned, options, lake, executor.platform()))
            lake.check_writable()
        request = SweepRequest(planned, options, options.command(ideas), trial_for_each_run=bool(callbacks))
        if callbacks:
            executor.use_callbacks(callbacks, local_logs_folder(lake) / request.sweep_id)
        if options.log_to and not head:
            executor.use_loggers(options.log_to, local_logs_folder(lake) / request.sweep_id)
        watcher = stack.enter_context(watching(quiet=options.quiet or options.verbose))
        for warning in warnings_about(planned, design, 1 if head else last_number(lake, planned, design)):
            watcher(warning)
        try:
            if head:
                from raybench.api.remote import sweep_on_head

                return sweep_on_head(head, request, watcher)
            completed = run_sweep(request, lake, executor, watcher)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(
                f"Finished runs are in the lake. To resume, run it again:\n  {request.command}"
            )
            raise
    return SweepResult(completed.documents, lake, completed.sweep_id, completed.status, options.fail_unless)


def _have_no_use_for_gpus(planned: Planned) -> bool:
    arms = [
        arm for each in planned if isinstance(each, PlannedComparison) for arm in (each.baseline, each.idea)
    ]
    return bool(arms) and all(arm.trainer and arm.trainer.device == "cpu" for arm in arms)


@contextmanager
def ending_as_ctrl_c_does() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into KeyboardInterrupt, unless they are handled or ignored already."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in signal.Signals if on_main_thread and number.name in ("SIGTERM", "SIGHUP")]
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
