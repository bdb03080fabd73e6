"""Training many runs of one arm at once, from unchanged single-model PyTorch. docs/lanes.md explains how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from raybench.jobs import RunResult, RunSpec
from raybench.lanes.dynamo import defer_import
from raybench.lanes.library import start_building, wait_for_library
from raybench.lanes.packs import WIDTH, Pack, best_kernel, stages_of
from raybench.lanes.proof import prove
from raybench.lanes.refusal import Refused
from raybench.lanes.shelf import Shelf
from raybench.lanes.worth import PACK_BYTES
from raybench.plugins.space import Config
from raybench.training.factory import RunFactory
from raybench.training.failures import summary

__all__ = ["Qualification", "Refused", "qualify", "share_programs", "train_pack", "warm_up"]


@dataclass(frozen=True)
class Qualification:
    kernels: tuple[str, ...]
    """The lane kernels earned, best first."""
    reason: str = ""
    """Why there are none, with the line at fault."""
    lanes: int = 1
    """How many runs a pack should hold."""


def warm_up() -> None:
    """For a process that serves only raybench's jobs. Call it before any optimizer is made."""
    start_building()
    defer_import()


def share_programs(folder: Path) -> None:
    """Name a private folder, gone when the sweep ends, in which forked children leave what they record."""
    Shelf.shared = folder


def qualify(
    factory: RunFactory, configs: Sequence[Config], tick: Callable[[], None] = lambda: None
) -> Qualification:
    wait_for_library(tick)
    kernel = best_kernel(factory.device)
    try:
        programs = prove(factory, kernel, configs, tick)
    except Exception as error:
        return Qualification((), str(_as_refusal(error)))
    return Qualification((kernel,), lanes=min(WIDTH, PACK_BYTES // max(program.size for program in programs)))


def train_pack(
    factory: RunFactory,
    kernel: str,
    specs: Sequence[RunSpec],
    *,
    score_test: bool,
    curve: bool,
    tick: Callable[[], None],
) -> list[RunResult]:
    """Train runs of any configs and seeds. A result does not depend on the other runs."""
    wait_for_library(tick)
    stages = stages_of(score_test=score_test, curve=curve, weights=factory.keep_weights)
    try:
        return Pack(factory, kernel, stages, tick).train(specs)
    except Refused:
        raise
    except Exception as error:
        raise _as_refusal(error) from error


def _as_refusal(error: Exception) -> Refused:
    """If the fault is the user's, the reference loop will meet it too, and report it."""
    return error if isinstance(error, Refused) else Refused(f"lanes raised {summary(error)}")
