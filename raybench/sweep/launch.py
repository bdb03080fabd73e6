"""From a user's words to a running sweep. Every mistake that can be found without Ray is found first."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from raybench.errors import InputError
from raybench.execution.addresses import is_jobs_api
from raybench.execution.nursery import Nursery
from raybench.execution.workers import Workers
from raybench.lake import Lake
from raybench.report.progress import watching
from raybench.sweep.catalog import Catalog
from raybench.sweep.dry_run import dry_run
from raybench.sweep.lineup import design_warnings, line_up
from raybench.sweep.options import Options
from raybench.sweep.result import DryRun, SweepResult
from raybench.sweep.session import Order, conduct, open_store, platform_of


class LazyNursery:
    """Started by its first user, since a sweep whose results are all in the lake needs none."""

    def __init__(self, stack: ExitStack) -> None:
        self._nursery: Nursery | None = None
        self._lock = threading.Lock()
        self.on_start: Callable[[], None] = lambda: None
        stack.callback(self._close)

    def __call__(self) -> Nursery:
        with self._lock:
            if self._nursery is None:
                self._nursery = Nursery()
                self.on_start()
            return self._nursery

    def _close(self) -> None:
        if self._nursery:
            self._nursery.close()


def launch(ideas: Sequence[str], given: Mapping[str, Any], *, keep_ray: bool) -> SweepResult | DryRun:
    if not ideas:
        raise InputError(
            "No idea was given.", "Name one, as in `raybench sweep clip`. `raybench list` shows them."
        )
    options = Options.read(given)
    options.check()
    design, settings = options.design(), options.settings(keep_ray=keep_ray)
    lake = Lake(options.lake)
    if options.lake:
        options = options.model_copy(
            update={"lake": lake.location if "://" in options.lake else options.lake}
        )
    with ExitStack() as stack:
        nursery = LazyNursery(stack)
        workers = stack.enter_context(Workers(settings, nursery))
        if not options.dry_run:
            # A file that has to be described is new or edited, so there will probably be runs to train.
            nursery.on_start = workers.prepare
        lineup = line_up(ideas, options, Catalog(nursery, options.timeout))
        head = settings.cluster_address if is_jobs_api(settings.cluster_address) else None
        if not head:
            if options.dry_run:
                return DryRun(dry_run(lineup, options, open_store(lineup, lake), platform_of(workers)))
            lake.check_writable()
        order = Order(lineup, options, options.command(ideas))
        watcher = stack.enter_context(watching(quiet=options.quiet))
        for warning in design_warnings(design, len(lineup)):
            watcher(warning)
        try:
            if head:
                from raybench.sweep.remote import sweep_on_head

                return sweep_on_head(head, order, watcher)
            completed = conduct(order, lake, workers, watcher)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"Finished runs are in the lake. To resume, run it again:\n  {order.command}")
            raise
    return SweepResult(completed.documents, lake, completed.sweep_id, completed.status, options.fail_unless)
