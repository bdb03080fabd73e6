"""The reference loop, which defines what a run means. Both arms go through it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

from torch import Tensor

from raybench.jobs import RunResult, RunSpec
from raybench.plugins.data import Batch
from raybench.plugins.intervention import overrides
from raybench.plugins.run import Run
from raybench.training.arithmetic import ArithmeticCounter
from raybench.training.checkpoints.checkpointer import NoCheckpoints
from raybench.training.context import RunContext
from raybench.training.factory import RunFactory, SeedData, optimizers_of, returned_module
from raybench.training.gradients import add_gradients
from raybench.training.meter import Meter
from raybench.training.milestones import Milestones
from raybench.training.ranks import Group
from raybench.training.rates import Rates
from raybench.training.scoring import evaluate, undoing_evaluation
from raybench.training.split_check import check_splitting

AroundStep = Callable[[Run], AbstractContextManager[None]]
NewMeter = Callable[[Run, RunContext | None], Meter]

COUNT_ARITHMETIC_EVERY = 8
"""Counting slows a small model's run, so it is done on one confirmation seed in this many."""


def train_run(
    factory: RunFactory,
    spec: RunSpec,
    *,
    score_test: bool,
    curve: bool = False,
    context: RunContext | None = None,
    checkpoints: NoCheckpoints | None = None,
    new_meter: NewMeter = Meter,
) -> RunResult:
    """Train and score one run. `curve` also scores the validation split along the way."""
    checkpoints = checkpoints or NoCheckpoints()

    def attempt(counted: bool = False) -> tuple[RunResult, int]:
        factory.seed_data(spec.seed)  # Drawing the data is not part of the run's time.
        checkpoints.start_clock()
        run = factory.start(spec.config, spec.seed, context)
        seed_data = factory.seed_data(spec.seed)
        try:
            checkpoints.begin(run, counted=counted)
            meter = train(
                run, seed_data, curve=curve, context=context, checkpoints=checkpoints, new_meter=new_meter
            )
            undo = undoing_evaluation(run) if factory.holds_runs else None
            evaluation = None
            if not meter.diverged():
                evaluation = evaluate(
                    run, seed_data, score_test=score_test, keep_weights=factory.keep_weights
                )
            result = meter.result(spec.run_id, evaluation, checkpoints.seconds())
            if undo:
                undo()
                factory.held = run
            return result, run._work.flops
        finally:
            if factory.held is not run:
                factory.rewind(seed_data)

    countable = not (factory.track.compile or Group.rank)
    if score_test and countable and spec.seed % COUNT_ARITHMETIC_EVERY == 0:
        # Some code cannot run under the counter. An error of its own comes again in the plain attempt.
        with suppress(Exception), ArithmeticCounter():
            result, flops = attempt(counted=True)
            return replace(result, flops=flops)
    return attempt()[0]


def train(
    run: Run,
    seed_data: SeedData,
    *,
    curve: bool = False,
    around_step: AroundStep = lambda _: nullcontext(),
    context: RunContext | None = None,
    checkpoints: NoCheckpoints | None = None,
    new_meter: NewMeter = Meter,
) -> Meter:
    meter = new_meter(run, context)
    if overrides(type(run.idea), "fit"):
        run.model = returned_module(run.idea.fit(run), "fit")
        return meter
    try:
        descend(run, seed_data, meter, Milestones(run, curve), around_step, checkpoints)
        meter.read_losses()
    except Exception:
        # The loss is read only at a pause, to spare the GPU a sync. A solver that chokes on NaN before
        # then has only found the divergence first.
        if not meter.diverged():
            raise
    return meter


def descend(
    run: Run,
    seed_data: SeedData,
    meter: Meter,
    milestones: Milestones,
    around_step: AroundStep,
    checkpoints: NoCheckpoints | None = None,
) -> None:
    idea, rates, checkpoints = run.idea, Rates(), checkpoints or NoCheckpoints()

    def backward(batch: Batch | None = None, *, accumulate: bool = False) -> Tensor:
        if not accumulate:
            run.optimizer.zero_grad()
            run.model.zero_grad()
        batch = run.batch if batch is None else batch
        check_splitting(run, batch)
        loss = add_gradients(run, batch, meter.add_loss)
        idea.gradients(run)
        return loss

    def goes_on(validate: bool) -> bool:
        """Read the losses since the last pause, and validate unless the run is over."""
        meter.read_losses()
        if run.stopped or meter.diverged():
            return False
        if validate:
            meter.validate(seed_data)
        return True

    with run._work.watching_inputs():
        checkpoints.resume(meter, rates)
        while True:
            for batch in checkpoints.batches(run):
                run.batch = batch
                rates.apply(optimizers_of(run), idea.lr_scale(run, min(run.step / run.steps, 1.0)))
                with around_step(run), meter.step():
                    idea.step(run, backward)
                run.step += 1
                run.position += 1
                meter.report_progress()
                if run.stopped or milestones.spent():
                    return
                if milestones.pauses_after_step() and not goes_on(milestones.validates_after_step()):
                    return
            if milestones.pauses_after_epoch() and not goes_on(milestones.validates_after_epoch()):
                return
            if milestones.is_last_epoch():
                return
            run.epoch, run.position = run.epoch + 1, 0
