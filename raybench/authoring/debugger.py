"""One run in this process, where a debugger can reach it."""

import pdb
import random
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from raybench.errors import RaybenchError
from raybench.jobs import RunResult, RunSpec
from raybench.plugins.description import Code
from raybench.plugins.snapshot import loading_apart
from raybench.training import torch_compat
from raybench.training.failures import failure
from raybench.training.function import load_trainer, run_trainer
from raybench.training.loop import load_arm
from raybench.training.reference import train_run


def run_here(
    codes: Sequence[Code], name: str, spec: RunSpec, device: str, *, score_test: bool, debug: bool
) -> RunResult:
    """`codes` are the track's and the arm's. `debug` stops in the arm's first line, and at an exception."""
    try:
        with _as_on_a_worker(codes, device), nullcontext() if debug else redirect_stdout(sys.stderr):
            if codes[0].class_name:
                run = partial(train_run, load_arm(codes, device, spec.config).factory)
            else:
                run = partial(run_trainer, load_trainer(codes[1]), name)
            with _stopping_in(codes[1:] or codes) if debug else nullcontext():
                return run(spec, score_test=score_test)
    except BdbQuit:
        raise KeyboardInterrupt from None
    except RaybenchError:
        raise
    except Exception as error:
        if debug:
            traceback.print_exception(error, limit=-3)
            pdb.post_mortem(error.__traceback__)
        failed = failure(error)
        raise RaybenchError(
            f"The run stopped: {failed.message}", failed.detail.rstrip(), failed.kind, *failed.fault[1:]
        ) from error


@contextmanager
def _as_on_a_worker(codes: Sequence[Code], device: str) -> Iterator[None]:
    """With one thread, which decides the rounding. The caller's own state comes back afterwards."""
    threads, python, numpy = torch.get_num_threads(), random.getstate(), np.random.get_state()
    strict, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    tunes_cudnn = torch.backends.cudnn.benchmark
    torch.set_num_threads(1)
    try:
        with loading_apart(codes), torch.random.fork_rng([device] if device == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads)
        if device == "cuda":
            torch_compat.use_deterministic_algorithms(strict, warn_only=only_warns)
            torch.backends.cudnn.benchmark = tunes_cudnn
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _stopping_in(codes: Sequence[Code]) -> Iterator[None]:
    files = {code.main.path for code in codes}

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_filename in files:
            sys.setprofile(None)
            pdb.Pdb().set_trace(frame)

    profiler, tracer = sys.getprofile(), sys.gettrace()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(profiler)
        sys.settrace(tracer)
