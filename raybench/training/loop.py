"""The runner for an idea on a track, in the reference loop or with the idea's own `fit`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch

from raybench.ids import digest
from raybench.jobs import Check, Checked, RunResult, SmokeResult, SmokeRun, TrackJob, Train
from raybench.plugins.description import Arm, Code
from raybench.plugins.files import check_unchanged
from raybench.plugins.intervention import Intervention
from raybench.plugins.loading import load_class, stack
from raybench.plugins.space import Config
from raybench.plugins.streams import seed_globals
from raybench.plugins.track_knobs import task_knobs, with_attributes
from raybench.training import torch_compat
from raybench.training.checking import check_arm
from raybench.training.checkpoints.checkpointer import Checkpointer
from raybench.training.context import JobContext
from raybench.training.data_sources import watch_functions
from raybench.training.factory import RunFactory, track_settings
from raybench.training.independence import SharedState
from raybench.training.patching import Patches
from raybench.training.reference import train_run
from raybench.training.smoke_run import smoke_run


class LoadedArm(NamedTuple):
    """The imported classes of an arm, and the factory that starts its runs."""

    factory: RunFactory
    parts: list[type[Intervention]]


class LoopRunner:
    """Trains runs one after another in plain PyTorch. This defines what a run means."""

    def check(self, job: Check, context: JobContext) -> Checked:
        _use_threads(job)  # Otherwise the job's own threads would pass for a plug-in's patch.
        patches = Patches()
        factory, parts = loaded_arm(job, job.arm)
        checked, configs = check_arm(job, factory, parts, context.heartbeat)
        if checked.status == "ok":
            checked = self.with_kernels(checked, factory, configs, context)
        return replace(checked, patched=patches.found())

    def with_kernels(
        self, checked: Checked, factory: RunFactory, configs: Sequence[Config], context: JobContext
    ) -> Checked:
        """Add the faster kernels for which the arm qualifies. The reference loop has none to offer."""
        return checked

    def smoke_run(self, job: SmokeRun, context: JobContext) -> SmokeResult:
        factory, parts = loaded_arm(job, job.arm)
        predictions = [prediction for part in parts for prediction in part.predictions]
        return smoke_run(factory, job, predictions, context.heartbeat)

    def train(self, job: Train, context: JobContext) -> Iterator[RunResult]:
        factory = loaded_arm(job, job.arm).factory
        factory.keep_weights, factory.holds_runs = job.keep_weights, bool(job.probes)
        for spec in job.runs:
            with context.run(spec.run_id) as run_context:
                run_context.delete_folder()  # A killed attempt may have left files.
                train = partial(
                    train_run,
                    factory,
                    spec,
                    score_test=job.score_test,
                    curve=job.phase == "confirm",
                    context=run_context,
                )
                plan = job.checkpoints
                yield Checkpointer(plan, factory, run_context).around(train) if plan else train()


_LOADED: dict[str, LoadedArm] = {}


def loaded_arm(job: TrackJob, arm: Arm) -> LoadedArm:
    """Load an arm once for each process, so that later jobs find its data drawn and its kernels traced."""
    key = digest(job.track.id, arm.checks_id, job.device)
    _use_threads(job)
    if key not in _LOADED:
        codes = [plugin.code for plugin in (job.track, *arm.parts)]
        for code in codes:
            check_unchanged(code)
        _LOADED[key] = load_arm(codes, job.device, job.track.pinned)
        _LOADED[key].factory.identity = key
    return _LOADED[key]


def _use_threads(job: TrackJob) -> None:
    if job.track.threads:
        torch.set_num_threads(job.track.threads)


def load_arm(codes: Sequence[Code], device: str, config: Config | None = None) -> LoadedArm:
    """Import the code of a track, and then that of each idea in the stack. `config` sets the data knobs."""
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
    _import_copies_of_the_track(codes)
    idea = stack(classes[1:])
    given = track_settings(classes[0], idea, config or {})
    track = with_attributes(classes[0], {knob: given[knob] for knob in given.keys() & task_knobs(classes[0])})
    shared = SharedState(codes, partial(watch_functions, classes[0]), classes=(track, idea))
    return LoadedArm(RunFactory(track, idea, device, shared=shared), classes[1:])


def _import_copies_of_the_track(codes: Sequence[Code]) -> None:
    """Import now any file of the track that a hook would import later, so that it is watched too."""
    paths = {source.path for source in (codes[0].main, *codes[0].modules.values())}
    for code in codes[1:]:
        for name, source in code.modules.items():
            if source.path in paths:
                seed_globals(0, torch.device("cpu"))
                import_module(name)


def make_cuda_repeatable() -> None:
    """Ask torch for the same numbers from the same run on a GPU."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    torch_compat.use_deterministic_algorithms(True, warn_only=True)
