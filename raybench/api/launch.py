"""From a user's words to a running sweep. Every mistake that can be found without Ray is found first."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from raybench.api.result import DryRun, SweepResult
from raybench.engine.dry_run import dry_run
from raybench.engine.replication import last_number
from raybench.engine.session import Order, conduct, open_store
from raybench.errors import InputError
from raybench.execution.addresses import is_jobs_api
from raybench.execution.local import LazyNursery
from raybench.execution.workers import Workers
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import plan_comparisons, warnings_about
from raybench.inputs.study import with_study
from raybench.lake import Lake
from raybench.report.progress import watching


def launch(ideas: Sequence[str], given: Mapping[str, Any], *, keep_ray: bool) -> SweepResult | DryRun:
    ideas, options = with_study(ideas, given)
    if not ideas:
        raise InputError(
            "No idea was given.", "Name one, as in `raybench sweep clip`. `raybench list` shows them."
        )
    options.check()
    design, settings = options.design(), options.settings(keep_ray=keep_ray)
    lake = Lake(options.lake)
    if options.lake:
        options = options.model_copy(
            update={"lake": lake.location if "://" in options.lake else options.lake}
        )
    with ExitStack() as stack:
        nursery = stack.enter_context(LazyNursery(keep=keep_ray))
        workers = stack.enter_context(Workers(settings, nursery))
        if not options.dry_run:
            # A file that has to be described is new or edited, so there will probably be runs to train.
            nursery.on_start = workers.prepare
        planned = plan_comparisons(ideas, options, Catalog(nursery, options.timeout))
        head = settings.cluster_address if is_jobs_api(settings.cluster_address) else None
        if not head:
            if options.dry_run:
                return DryRun(dry_run(planned, options, open_store(planned, lake), workers.platform()))
            lake.check_writable()
        order = Order(planned, options, options.command(ideas))
        watcher = stack.enter_context(watching(quiet=options.quiet))
        for warning in warnings_about(planned, design, 1 if head else last_number(lake, planned, design)):
            watcher(warning)
        try:
            if head:
                from raybench.api.remote import sweep_on_head

                return sweep_on_head(head, order, watcher)
            completed = conduct(order, lake, workers, watcher)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"Finished runs are in the lake. To resume, run it again:\n  {order.command}")
            raise
    return SweepResult(completed.documents, lake, completed.sweep_id, completed.status, options.fail_unless)
