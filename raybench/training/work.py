"""Doing one job, in a process that serves a single track and arm."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from raybench.plugins.describe import describe_file
from raybench.plugins.description import BASELINE, Arm, Code, digest
from raybench.plugins.files import check_unchanged
from raybench.plugins.intervention import Intervention
from raybench.plugins.loading import load_class, stack
from raybench.training import lanes
from raybench.training.checking import check, only_declared_files
from raybench.training.failures import failure
from raybench.training.jobs import (
    REFERENCE,
    Check,
    Describe,
    Described,
    Job,
    LanesRefused,
    Measure,
    Measured,
    Rehearse,
    Result,
    TrackJob,
    Train,
    Trained,
    Yardsticks,
    YardstickScores,
)
from raybench.training.patching import Patches
from raybench.training.probing import measure
from raybench.training.reference import train_run
from raybench.training.rehearsal import rehearse, rehearse_trainer
from raybench.training.setup import Bench, seed_globals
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
        case Rehearse() if job.arm.trainer:
            return rehearse_trainer(load_trainer(job.arm.parts[0].code), job)
        case Rehearse():
            return rehearse(_load(job, job.arm).bench, job, tick)
        case Train() if job.arm.trainer:
            return train_with(load_trainer(job.arm.parts[0].code), job, tick)
        case Train():
            return _train(job, tick)
        case Measure():
            return _measure(job, tick)
        case Yardsticks():
            return _yardsticks(job, tick)


def _train(job: Train, tick: Tick) -> Trained | LanesRefused:
    bench = _load(job, job.arm).bench
    bench.keep_weights = job.keep_weights
    wanted = {"score_test": job.score_test, "curve": job.phase == "confirm"}
    if job.kernel != REFERENCE:
        try:
            return Trained(tuple(lanes.train_pack(bench, job.kernel, job.runs, tick=tick, **wanted)))
        except lanes.Refused as refusal:
            return LanesRefused(str(refusal))
    results = []
    for spec in job.runs:
        tick()
        results.append(train_run(bench, spec, **wanted))
    return Trained(tuple(results))


def _measure(job: Measure, tick: Tick) -> Measured:
    predictions = [p for part in _load(job, job.probes_of).parts for p in part.predictions]
    bench = _load(job, job.arm).bench
    measurements = []
    for spec in job.runs:
        tick()
        measurements += measure(bench, spec, predictions, job.probe_config)
    return Measured(tuple(measurements))


def _yardsticks(job: Yardsticks, tick: Tick) -> YardstickScores:
    bench = _load(job, Arm(BASELINE)).bench
    scores = []
    for seed in job.seeds:
        tick()
        scores.append(yardstick_scores(bench, seed))
    return YardstickScores(*zip(*scores, strict=True))


class _Loaded(NamedTuple):
    bench: Bench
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
        _LOADED[key].bench.identity = key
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
    return _Loaded(Bench(classes[0], stack(classes[1:]), device), classes[1:])


def make_cuda_repeatable() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    # The public function imports torch's compiler, which would cost each child two seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
