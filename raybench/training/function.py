"""The runner for a user's trainer, which takes the place of a track and of the reference loop."""

import os
import time
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from raybench.errors import InputError
from raybench.jobs import Check, Checked, RunResult, RunSpec, SmokeResult, SmokeRun, Train
from raybench.plugins.data import CPU
from raybench.plugins.description import Code
from raybench.plugins.files import check_unchanged
from raybench.plugins.loading import load_class
from raybench.plugins.streams import seed_globals, stream_seed
from raybench.plugins.trainer import Trainer, TrainerRun, takes_run
from raybench.processes import THREAD_VARIABLES
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.protocol.seeds import SEEDS_TO_DIFFER, repeats_one_score, seed_has_no_effect
from raybench.stats.blocks import block_positions
from raybench.training.context import JobContext, RunContext
from raybench.training.independence import reset_trainer
from raybench.training.results import reported_result

_verified: set[str] = set()
"""The ids of the arms whose files this process has found unchanged."""


def load_trainer(code: Code) -> Trainer:
    seed_globals(0, CPU)
    trainer = load_class(code)
    reset_trainer(code)
    return trainer


class FunctionRunner:
    """Trains by calling a function that was declared with `rb.trainer`."""

    def check(self, job: Check, context: JobContext) -> Checked:
        """Only import the function. It cannot be tried in part, so its first real run is its check."""
        load_trainer(job.arm.parts[0].code)
        return Checked("ok")

    def smoke_run(self, job: SmokeRun, context: JobContext) -> SmokeResult:
        """Make whole runs on new seeds until their scores show that the seed matters."""
        results: list[RunResult] = []
        for seed in range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + job.most_seeds):
            context.heartbeat()
            trainer, spec = load_trainer(job.arm.parts[0].code), RunSpec("", job.configs[0], seed)
            results.append(run_trainer(trainer, job.arm.name, spec, score_test=job.rehearse and not results))
            if trainer.sampling == "fixed" or not repeats_one_score([run.val_metric for run in results]):
                break
            if len(results) == SEEDS_TO_DIFFER:
                raise seed_has_no_effect(job.arm.name, results[0].val_metric)
        score = results[0].val_metric
        return SmokeResult((None if score is None else score.hex(),), None, results[-1].seconds)

    def train(self, job: Train, context: JobContext) -> Iterator[RunResult]:
        if job.arm.id not in _verified:
            check_unchanged(job.arm.parts[0].code)
            _verified.add(job.arm.id)
        if job.track.threads:
            _use_threads(job.track.threads)
        for spec in job.runs:
            with context.run(spec.run_id) as run_context:
                trainer = load_trainer(job.arm.parts[0].code)
                result = run_trainer(
                    trainer, job.arm.name, spec, score_test=job.score_test, context=run_context
                )
                yield result


def run_trainer(
    trainer: Trainer, name: str, spec: RunSpec, *, score_test: bool, context: RunContext | None = None
) -> RunResult:
    seed_globals(
        stream_seed(spec.seed, "training"), torch.device("cuda" if torch.cuda.is_available() else CPU)
    )
    started = time.perf_counter()
    run = TrainerRun(context or RunContext())
    returned = trainer(dict(spec.config), spec.seed, *[run] * takes_run(trainer.function))
    val, test = _two_scores(returned, trainer, run, name)
    val_metric = float(_values(val, name, "validation").mean())
    test_metric, blocks = None, None
    if score_test or not callable(test):
        # While tuning only its form is looked at, so that a mistake shows before tuning is paid for.
        values = _values(test, name, "test")
        if trainer.sampling == "fixed" and len(values) < 2 and np.isfinite(values).all():
            raise InputError(
                f"{name} has a fixed test set but gives one test score, so its luck cannot be measured.",
                "Return an array with a score for each test example, or for each of about 20 blocks of them.",
            )
        if score_test:
            test_metric = float(values.mean())
            blocks = [float(values[block].mean()) for block in block_positions(len(values))]
    others = returned if isinstance(returned, Mapping) else {}
    return reported_result(
        spec.run_id,
        name,
        val=val_metric,
        test=test_metric,
        test_blocks=blocks,
        seconds=time.perf_counter() - started,
        curves=run.curves,
        declared=("val", "validation", "test", trainer.metric),
        further={str(name): float(value) for name, value in others.items() if isinstance(value, Real)},
    )


def _two_scores(returned: Any, trainer: Trainer, run: TrainerRun, name: str) -> tuple[Any, Any]:
    """Return the validation score and the test score. With no test score, the validation score is both."""
    if returned is None and trainer.metric in run.curves:
        returned = run.curves[trainer.metric][-1][1]
    if isinstance(returned, Mapping):
        for key in (key for key in ("val", "validation", trainer.metric) if key in returned):
            return returned[key], returned.get("test", returned[key])
    elif isinstance(returned, tuple | list):
        if len(returned) == 2:
            return returned[0], returned[1]
    elif returned is not None:
        return returned, returned
    raise InputError(
        f"{name} returned {repr(returned)[:80]}, which holds no validation score.",
        'End it with `return val` or `return val, test`, or return {"val": ..., "test": ...}.',
    )


def _use_threads(count: int) -> None:
    """Set torch's threads, and those of the libraries and processes that the trainer has yet to start."""
    torch.set_num_threads(count)
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))


def _values(score: Any, name: str, split: str) -> np.ndarray:
    score = score() if callable(score) else score
    try:
        values = np.atleast_1d(score.detach().cpu().double() if isinstance(score, torch.Tensor) else score)
        usable = values.dtype.kind in "fiub" and values.size > 0 and values.size == len(values)
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise InputError(
            f"The {split} score of {name} is {repr(score)[:80]}.",
            "Give a number, or an array with one for each example. NaN marks a run that diverged.",
        )
    return values.astype(float).ravel()
