"""Training many runs of one arm at once, from unchanged single-model PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raybench.plugins.space import Config
from raybench.training.jobs import RunResult, RunSpec
from raybench.training.setup import Bench

__all__ = ["Qualification", "Refused", "qualify", "train_pack", "warm_up"]


class Refused(Exception):
    """Lanes met something that they cannot be trusted with."""


@dataclass(frozen=True)
class Qualification:
    kernels: tuple[str, ...]
    reason: str = ""
    lanes: int = 1


def warm_up() -> None:
    """Pay for one-off lazy imports."""


def qualify(bench: Bench, configs: Sequence[Config]) -> Qualification:
    return Qualification((), "no lane kernel is available")


def train_pack(
    bench: Bench,
    kernel: str,
    specs: Sequence[RunSpec],
    *,
    score_test: bool,
    curve: bool,
    tick: Callable[[], None],
) -> list[RunResult]:
    raise Refused("no lane kernel is available")
