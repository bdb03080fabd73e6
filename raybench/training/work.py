"""Doing one job, in a process that serves a single track and arm."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from raybench import lanes
from raybench.ids import digest
from raybench.jobs import (
    REFERENCE,
    Check,
    Describe,
    Described,
    Job,
    LanesRefused,
    Measure,
    Measured,
    Result,
    SmokeRun,
    TrackJob,
    Train,
    Trained,
    Yardsticks,
    YardstickScores,
)
from raybench.plugins.describe import describe_file
from raybench.plugins.description import BASELINE, Arm, Code
from raybench.plugins.files import check_unchanged
from raybench.plugins.intervention import Intervention
from raybench.plugins.loading import load_class, stack
from raybench.training.checking import check, only_declared_files
from raybench.training.factory import RunFactory, seed_globals
from raybench.training.failures import failure
from raybench.training.patching import Patches
from raybench.training.probing import measure
from raybench.training.reference import train_run
from raybench.training.smoke_run import smoke_run, smoke_run_trainer
from raybench.training.trainers import check_trainer, load_trainer, train_with
from raybench.training.yardsticks import yardstick_scores

Tick = Callable[[], None]
"""Called as each run begins, so that whoever waits can tell a long job from a hung one."""


def warm_up() -> None:
    """Pay once, before forking, for what torch imports on first use. Starts no thread and no CUDA."""
    torch.set_num_threads(1)
    lanes.warm_up()
    # No step: it asks whether CUDA is capturing, after which no forked child could use a GPU.
    torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))]).zero_grad()


def perform(job: Job, tick: Tick = lambda: None) -> Result:
    try:
        return _perform(job, tick)
    except (Exception, SystemExit) as error:
        return failure(error)


def _perform(job: Job, tick: Tick) -> Result:
    match job:
        case Describe():
            seed_globals(0, torch.device("cpu"))
            ideas, tracks = describe_file(job.path, job.cwd)
            return Described(tuple(ideas), tuple(tracks))
        case Check() if job.arm.trainer:
            with only_declared_files(job.arm.parts):
                return check_trainer(load_trainer(job.arm.parts[0].code), job.arm.name, job.configs[0], tick)
        case Check():
            patches = Patches()
            with only_declared_files([job.track, *job.arm.parts]):
                return replace(check(job, *_load(job, job.arm), tick), patched=patches.found())
        case SmokeRun() if job.arm.trainer:
            return smoke_run_trainer(load_trainer(job.arm.parts[0].code), job)
        case SmokeRun():
            return smoke_run(_load(job, job.arm).factory, job, tick)
        case Train() if job.arm.trainer:
            return train_with(load_trainer(job.arm.parts[0].code), job, tick)
        case Train():
            return _train(job, tick)
        case Measure():
            return _measure(job, tick)
        case Yardsticks():
            return _yardsticks(job, tick)


def _train(job: Train, tick: Tick) -> Trained | LanesRefused:
    factory = _load(job, job.arm).factory
    factory.keep_weights = job.keep_weights
    wanted = {"score_test": job.score_test, "curve": job.phase == "confirm"}
    if job.kernel != REFERENCE:
        try:
            return Trained(tuple(lanes.train_pack(factory, job.kernel, job.runs, tick=tick, **wanted)))
        except lanes.Refused as refusal:
            return LanesRefused(str(refusal))
    results = []
    for spec in job.runs:
        tick()
        results.append(train_run(factory, spec, **wanted))
    return Trained(tuple(results))


def _measure(job: Measure, tick: Tick) -> Measured:
    predictions = [p for part in _load(job, job.probes_of).parts for p in part.predictions]
    factory = _load(job, job.arm).factory
    measurements = []
    for spec in job.runs:
        tick()
        measurements += measure(factory, spec, predictions, job.probe_config)
    return Measured(tuple(measurements))


def _yardsticks(job: Yardsticks, tick: Tick) -> YardstickScores:
    factory = _load(job, Arm(BASELINE)).factory
    scores = []
    for seed in job.seeds:
        tick()
        scores.append(yardstick_scores(factory, seed))
    return YardstickScores(*zip(*scores, strict=True))


class _Loaded(NamedTuple):
    factory: RunFactory
    parts: list[type[Intervention]]


_LOADED: dict[str, _Loaded] = {}


def _load(job: TrackJob, arm: Arm) -> _Loaded:
    """Kept, so that later jobs find the data drawn and the kernels traced."""
    key = digest(job.track.id, arm.checks_id, job.device)
    if key not in _LOADED:
        codes = [plugin.code for plugin in (job.track, *arm.parts)]
        for code in codes:
            check_unchanged(code)
        _LOADED[key] = load_arm(codes, job.device)
        _LOADED[key].factory.identity = key
    return _LOADED[key]


def load_arm(codes: Sequence[Code], device: str) -> _Loaded:
    """From the code of a track, and then of each idea in the stack."""
    if device == "cuda":
        make_cuda_repeatable()
    classes = []
    for code in codes:
        # A random tensor made at import must be the same one in every process.
        seed_globals(0, torch.device("cpu"))
        classes.append(load_class(code))
    for code in codes:
        if code.files:
            os.chdir(code.folder)
    return _Loaded(RunFactory(classes[0], stack(classes[1:]), device), classes[1:])


def make_cuda_repeatable() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    # The public function imports torch's compiler, which would cost each child two seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
