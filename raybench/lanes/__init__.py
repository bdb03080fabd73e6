"""Lanes train many runs of one arm at once, from unchanged single-model PyTorch.

`trace/` records one whole run of the reference loop, `compile/` turns the recording into a program, and
`kernels/` replay that program for other configs and seeds. Each replayed run is a *lane*. `qualify` checks
that an arm's lanes agree with the reference loop, and `train_pack` then trains with them. docs/lanes.md
explains the design.

Importing this package raises `ImportError` on a torch that lacks one of the names in `compat`.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from raybench.jobs import RunResult, RunSpec
from raybench.lanes.kernels.library import spare_folders, start_building, wait_for_library
from raybench.lanes.packs import BATCHED, Pack, best_kernel, no_native_kernel, stages_of, width_of
from raybench.lanes.parity import check_parity, record_paths
from raybench.lanes.program_cache import ProgramCache
from raybench.lanes.refusal import Refused
from raybench.plugins.space import Config
from raybench.training.factory import RunFactory
from raybench.training.failures import reraise_hardware_fault, summary
from raybench.training.frozen import kept_state
from raybench.training.scoring import saved_weights

__all__ = ["Qualification", "Refused", "qualify", "share_programs", "train_pack", "warm_up"]


@dataclass(frozen=True)
class Qualification:
    """The outcome of `qualify`: the kernels that an arm may use, or the reason why it may use none."""

    kernels: tuple[str, ...]
    """The kernel that passed the parity check, or nothing. Only one is tried."""
    reason: str = ""
    """Why there are none, with the line at fault."""
    lanes: int = 1
    """How many runs a pack should hold."""


def warm_up() -> None:
    """Start building the native kernel in the background, so that the first pack waits less for it."""
    start_building()


def share_programs(folder: Path) -> None:
    """Make this process and its forked children share the programs that they record.

    The programs are pickled into `folder`, so it must be private and must go when this process ends. The
    native kernel goes there too, if the cache cannot hold it.
    """
    spare_folders[:] = [folder]
    ProgramCache.shared = folder


def qualify(
    factory: RunFactory,
    configs: Sequence[Config],
    tick: Callable[[], None] = lambda: None,
    has_compiler: bool | None = None,
) -> Qualification:
    """Decide whether an arm may train as lanes, by recording it and running the parity check.

    `configs` should take every path through the arm's code. `tick` is called now and then, to show that the
    work has not hung. An arm that fails gets a `Qualification` with no kernels, unless the hardware is at
    fault: that error is raised. `has_compiler`, if given, decides the kernel, so that all nodes agree on it.
    """
    try:
        with _without_tf32(factory.device):
            recorded = record_paths(factory, configs, tick)
    except Exception as error:
        return Qualification((), str(_as_refusal(error)))
    # Most refusals have come by now, without waiting for the kernel to be built.
    wait_for_library(tick)
    kernel = BATCHED if has_compiler is False else best_kernel(factory.device)
    if has_compiler and factory.device.type == "cpu" and kernel == BATCHED:
        raise no_native_kernel()
    try:
        with _without_tf32(factory.device):
            programs = check_parity(factory, kernel, configs, tick, recorded)
    except Exception as error:
        return Qualification((), str(_as_refusal(error)))
    return Qualification((kernel,), lanes=min(map(width_of, programs)))


def train_pack(
    factory: RunFactory,
    kernel: str,
    specs: Sequence[RunSpec],
    *,
    score_test: bool,
    curve: bool,
    tick: Callable[[], None],
) -> list[RunResult]:
    """Train runs of any configs and seeds with a kernel that `qualify` gave, and return their results.

    The results are in the order of `specs`, and none depends on the other runs of the pack. It raises
    `Refused` if a run does something that lanes cannot replay; the caller then uses the reference loop.
    """
    wait_for_library(tick)
    stages = stages_of(score_test=score_test, curve=curve, weights=bool(factory.keep_weights))
    pack = Pack(factory, kernel, stages, tick)
    try:
        with _without_tf32(factory.device):
            results = pack.train(specs)
    except Exception as error:
        if (refusal := _as_refusal(error)) is error:
            raise
        raise refusal from error
    if factory.keep_weights == "trained":
        return [_without_frozen(factory, *pair) for pair in zip(specs, results, strict=True)]
    return results


def _without_frozen(factory: RunFactory, spec: RunSpec, result: RunResult) -> RunResult:
    """Leave out the weights that never changed. That depends on their values, so it cannot be traced."""
    if not (result.weights and (frozen := factory.start(spec.config, spec.seed)._frozen)):
        return result
    return replace(result, weights=saved_weights(kept_state(torch.load(io.BytesIO(result.weights)), frozen)))


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """Have cuDNN compute in float32, as the primitives do. Its default rounds a convolution at about 1e-3."""
    if device.type != "cuda":
        yield
        return
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _as_refusal(error: Exception) -> Refused:
    """Turn an error into a refusal. If the fault is the user's, the reference loop will report it.

    A fault of the hardware is raised instead, since the lake would keep a refusal for good.
    """
    try:
        reraise_hardware_fault(error)
    except Exception as fault:
        fault.add_note("This happened in lanes. `--engine reference` trains without them, in less memory.")
        raise
    return error if isinstance(error, Refused) else Refused(f"lanes raised {summary(error)}")
