"""Performs one job, in a child process that serves a single track and arm."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from raybench.execution.sandbox import other_ranks
from raybench.jobs import (
    Check,
    Describe,
    Described,
    Job,
    LanesRefused,
    Measure,
    Measured,
    Result,
    RunEvent,
    RunResult,
    SmokeRun,
    Train,
    Yardsticks,
    YardstickScores,
    plugins_of,
    uses_lanes,
)
from raybench.plugins.describe import describe_file
from raybench.plugins.description import BASELINE, Arm
from raybench.plugins.predictions import Prediction
from raybench.plugins.streams import seed_globals
from raybench.training import torch_compat
from raybench.training.context import JobContext
from raybench.training.declared_reads import only_declared_reads
from raybench.training.failures import failure, summary
from raybench.training.function import FunctionRunner
from raybench.training.loop import LoopRunner, loaded_arm
from raybench.training.probing import measure, measure_trained
from raybench.training.runner import Runner, perform_with
from raybench.training.yardsticks import yardstick_scores


def warm_up() -> None:
    """Pay once, before forking, for what a run imports on first use. This starts no thread and no CUDA."""
    torch.set_num_threads(1)
    torch_compat.defer_dynamo_import()
    import_module("numpy.random")
    # A step would ask whether CUDA is capturing, after which no forked child could use a GPU.
    torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))]).zero_grad()


def warm_up_lanes(programs_folder: Path) -> None:
    """Import lanes before forking a child that needs them. If they cannot be imported, the child says why."""
    with suppress(Exception):
        lanes = import_module("raybench.lanes")
        lanes.share_programs(programs_folder)
        lanes.warm_up()


def perform(job: Job, context: JobContext | None = None) -> Result:
    """Perform a job and return its result. Each finished run is sent to `context` on the way."""
    if other_ranks.are_needed(job):
        return other_ranks.perform_together(job, context or JobContext(), perform_here)
    return perform_here(job, context or JobContext())


def perform_here(job: Job, context: JobContext) -> Result:
    """Do this process's part of a job, which is all of it unless the job has several ranks."""
    try:
        with only_declared_reads(plugins_of(job), getattr(job, "sweep_began", None)) as check_reads:
            return _perform(job, _checking_first(job, context, check_reads))
    except (Exception, SystemExit) as error:
        return failure(error, plugins_of(job))


def _checking_first(job: Job, context: JobContext, check_reads: Callable[[], None]) -> JobContext:
    """Return a context that lets no run's result out before its reads have been checked.

    The probes that came with the run follow, since only then may its process import another arm's code.
    """

    def send(event: RunEvent) -> None:
        if isinstance(event, RunResult):
            check_reads()
            if isinstance(job, Train) and job.probes:
                # Whatever fails here fails again in the replay, which reports it and costs no run.
                with suppress(Exception):
                    probed = tuple(_probe_trained(probes, event, context) for probes in job.probes)
                    check_reads()
                    event = replace(event, probed=probed)
        context.send(event)

    return replace(context, send=send)


def _perform(job: Job, context: JobContext) -> Result:
    match job:
        case Describe():
            seed_globals(0, torch.device("cpu"))
            ideas, tracks, footprint = describe_file(job.path, job.cwd)
            return Described(tuple(ideas), tuple(tracks), footprint)
        case Check() | Train() if uses_lanes(job):
            return _with_lanes(job, context)
        case Check() | SmokeRun() | Train():
            return perform_with(FunctionRunner() if job.arm.trainer else LoopRunner(), job, context)
        case Measure():
            return _measure(job, context)
        case Yardsticks():
            return _yardsticks(job, context)


def _with_lanes(job: Check | Train, context: JobContext) -> Result:
    """Use lanes, or fall back to the reference loop on a version of torch whose private names differ."""
    try:
        lanes: ModuleType = import_module("raybench.lanes")
        runner: Runner = import_module("raybench.lanes.runner").LanesRunner()
    except Exception as error:
        reason = f"lanes do not work with torch {torch.__version__} ({summary(error)})"
        if isinstance(job, Train):
            return LanesRefused(reason)
        checked = LoopRunner().check(job, context)
        return replace(checked, message=checked.message or reason)
    try:
        return perform_with(runner, job, context)
    except lanes.Refused as refusal:
        return LanesRefused(str(refusal))


def _predictions(job: Measure) -> list[Prediction]:
    return [prediction for part in loaded_arm(job, job.probes_of).parts for prediction in part.predictions]


def _probe_trained(job: Measure, result: RunResult, context: JobContext) -> Measured:
    context.heartbeat()
    run = loaded_arm(job, job.arm).factory.held
    assert run
    return Measured(tuple(measure_trained(run, result, _predictions(job), job.probe_config)))


def _measure(job: Measure, context: JobContext) -> Measured:
    predictions, factory = _predictions(job), loaded_arm(job, job.arm).factory
    measurements = []
    for spec in job.runs:
        context.heartbeat()
        measurements += measure(factory, spec, predictions, job.probe_config)
    return Measured(tuple(measurements))


def _yardsticks(job: Yardsticks, context: JobContext) -> YardstickScores:
    factory = loaded_arm(job, Arm(BASELINE)).factory
    scores = []
    for seed in job.seeds:
        context.heartbeat()
        scores.append(yardstick_scores(factory, seed))
    return YardstickScores(*zip(*scores, strict=True))
