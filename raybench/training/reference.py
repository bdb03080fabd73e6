"""The reference loop, which defines what a run means. Both arms go through it."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from raybench.jobs import RunResult, RunSpec
from raybench.plugins.data import Batch
from raybench.plugins.intervention import overrides
from raybench.plugins.run import Run
from raybench.training.context import RunContext
from raybench.training.factory import RunFactory, SeedData, returned_module
from raybench.training.meter import Meter
from raybench.training.scoring import SplitScores, evaluate, predicting, saved_weights, validation_epochs

AroundStep = Callable[[Run], AbstractContextManager[None]]


def train_run(
    factory: RunFactory,
    spec: RunSpec,
    *,
    score_test: bool,
    curve: bool = False,
    context: RunContext | None = None,
) -> RunResult:
    """Train and score one run. `curve` also scores the validation split along the way."""
    seed_data = factory.seed_data(spec.seed)
    started = time.perf_counter()
    run = factory.start(spec.config, spec.seed, context)
    meter = train(run, seed_data, curve=curve, context=context)
    scores = SplitScores(math.nan) if meter.diverged() else evaluate(run, seed_data, score_test=score_test)
    result = meter.result(spec.run_id, scores, time.perf_counter() - started)
    if factory.keep_weights and scores.finite:
        with predicting(run) as model:
            return replace(result, weights=saved_weights(model.state_dict()))
    return result


def train(
    run: Run,
    seed_data: SeedData,
    *,
    curve: bool = False,
    around_step: AroundStep = lambda _: nullcontext(),
    context: RunContext | None = None,
) -> Meter:
    meter = Meter(run, context)
    if overrides(type(run.idea), "fit"):
        run.model = returned_module(run.idea.fit(run), "fit")
        return meter
    try:
        descend(run, seed_data, meter, validation_epochs(run.hp.epochs) if curve else set(), around_step)
    except Exception:
        # The loss is read once an epoch, to spare the GPU a sync. A solver that chokes on NaN before
        # then has only found the divergence first.
        if not meter.diverged():
            raise
    return meter


def descend(
    run: Run, seed_data: SeedData, meter: Meter, validate_after: set[int], around_step: AroundStep
) -> None:
    idea = run.idea
    initial_rates = [group["lr"] for group in run.optimizer.param_groups]

    def backward(batch: Batch | None = None, *, accumulate: bool = False) -> Tensor:
        if not accumulate:
            run.optimizer.zero_grad()
            run.model.zero_grad()
        with torch.enable_grad():
            loss = idea.loss(run, run.batch if batch is None else batch)
            meter.count_backward(loss)
            loss.backward()
        idea.gradients(run)
        return loss.detach()

    for epoch in range(run.hp.epochs):
        run.epoch = epoch
        for batch in idea.batches(run):
            run.batch = batch
            scale = idea.lr_scale(run, min(run.step / run.steps, 1.0))
            for group, rate in zip(run.optimizer.param_groups, initial_rates, strict=False):
                group["lr"] = rate * scale
            with around_step(run), meter.step():
                idea.step(run, backward)
            run.step += 1
            meter.report_progress()
            if run.stopped:
                break
        meter.end_epoch()
        if run.stopped or meter.diverged():
            return
        if run.epoch in validate_after:
            meter.validate(seed_data)
