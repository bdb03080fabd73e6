"""Runs a second on one core: a pack of lanes in a warm worker, against a plain PyTorch loop.

    python benchmarks/training.py [--kernel native batched] [--repeats 3] [--only tabular] [--json FILE]

Each pack has 32 seeds that the worker has not seen, so both sides pay for drawing data, initialising and
scoring. Each case is also trained in float64, where lanes must match the reference loop and the plain loop.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from training_plain import Changes, builtin, plain_run

import raybench as rb
from raybench import lanes
from raybench.jobs import RunResult, RunSpec
from raybench.lanes.packs import best_kernel
from raybench.lanes.parity import NORM_TOLERANCE, difference, in_float64
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

PACK, PLAIN_RUNS = 32, 3
PARITY = 1e-8


def with_gelu(config: dict, model: Any) -> nn.Module:
    return nn.Sequential(*(nn.GELU() if isinstance(layer, nn.ReLU) else layer for layer in model))


def damped(config: dict, model: nn.Module, output: Tensor, y: Tensor, epoch: int) -> Tensor:
    eps = max(config["eps_min"], config["eps0"] * config["eps_decay"] ** epoch)
    return (output - y).square().mean() + eps / 2 * sum(w.square().sum() for w in model.parameters())


def lion(weights: Any, **settings: float) -> torch.optim.Optimizer:
    return sys.modules[builtin("interventions", "lion").__module__].LionOptimizer(weights, settings)


def clip(config: dict, model: nn.Module, backward: Callable[[], None]) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), config["clip"])


def sam(config: dict, model: nn.Module, backward: Callable[[], None]) -> None:
    weights: list[Any] = list(model.parameters())
    with torch.no_grad():
        reach = config["rho"] / (nn.utils.get_total_norm([weight.grad for weight in weights]) + 1e-12)
        start = [weight.clone() for weight in weights]
        for weight in weights:
            weight.add_(reach * weight.grad)
    backward()
    with torch.no_grad():
        for weight, value in zip(weights, start, strict=True):
            weight.copy_(value)


class Case(NamedTuple):
    track: str
    idea: str = "baseline"
    changes: Changes = Changes()
    knobs: dict[str, float] = {}

    @property
    def config(self) -> Any:
        return {"lr": 0.01, "weight_decay": 1e-3, **self.knobs}

    def factory(self, device: str = "cpu") -> RunFactory:
        idea = rb.Intervention if self.idea == "baseline" else builtin("interventions", self.idea)
        return RunFactory(builtin("tracks", self.track), idea, device)


CASES = [
    Case("tabular"),
    Case("tabular", "gelu", Changes(model=with_gelu)),
    Case(
        "tabular", "tikhonov_damping", Changes(loss=damped), {"eps0": 0.01, "eps_decay": 0.7, "eps_min": 1e-6}
    ),
    Case("tabular", "lion", Changes(optimizer=lion), {"lr": 0.003}),
    Case("tabular", "clip", Changes(after_backward=clip), {"clip": 1.0}),
    Case("tabular", "sam", Changes(after_backward=sam), {"rho": 0.03}),
    Case("dynamics"),
    Case("vision"),
    Case("language"),
]


def pack(factory: RunFactory, kernel: str, config: Any, seeds: list[int]) -> list[RunResult]:
    specs = [RunSpec("", config, seed) for seed in seeds]
    return lanes.train_pack(factory, kernel, specs, score_test=True, curve=False, tick=lambda: None)


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    """Both sides end by reading a result, so a GPU has finished too."""
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


@contextmanager
def torchs_defaults() -> Iterator[None]:
    """On a GPU raybench pays for deterministic algorithms, and a plain loop would not."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(before, warn_only=True)


def float64_gap(case: Case, kernels: list[str], device: str) -> float:
    """The largest relative difference in the test metric, on a run other than the one recorded."""
    gaps = []
    with in_float64(case.factory(device)) as exact:
        reference = train_run(exact, RunSpec("", case.config, 1), score_test=True)
        # The `vision` track names its data's type, so the plain loop cannot be recast.
        plain = (
            [] if case.track == "vision" else [plain_run(case.track, case.changes, case.config, 1, device)]
        )
        for kernel in kernels:
            result: Any = pack(exact, kernel, case.config, [0, 1])[1]
            if what := difference(result, reference, PARITY, NORM_TOLERANCE):
                sys.exit(f"{case.idea} on {case.track}: {kernel} lanes gave another {what} in float64")
            gaps += [abs(result.test_metric / other - 1) for other in (reference.test_metric, *plain)]
    if max(gaps) > PARITY:
        sys.exit(f"{case.idea} on {case.track}: the plain loop trains another run")
    return max(gaps)


def measure(case: Case, kernels: list[str], repeats: int, device: str = "cpu") -> dict[str, Any]:
    factory, seeds = case.factory(device), count(100)
    with torchs_defaults():
        plain_run(case.track, case.changes, case.config, 0, device)
    qualifying = seconds(lanes.qualify, factory, [case.config])
    for kernel in kernels:
        pack(factory, kernel, case.config, [0] * (PACK if kernel == "batched" else 1))
    plain: list[float] = []
    each: dict[str, list[float]] = {kernel: [] for kernel in kernels}
    for _ in range(repeats):
        runs = [(case.track, case.changes, case.config, next(seeds), device) for _ in range(PLAIN_RUNS)]
        with torchs_defaults():
            plain.append(statistics.mean(seconds(plain_run, *run) for run in runs))
        for kernel in kernels:
            each[kernel].append(
                seconds(pack, factory, kernel, case.config, [next(seeds) for _ in range(PACK)]) / PACK
            )
    return {
        "track": case.track,
        "idea": case.idea,
        "plain_ms": 1e3 * statistics.median(plain),
        "lanes_ms": {kernel: 1e3 * statistics.median(times) for kernel, times in each.items()},
        "ratio": {
            kernel: statistics.median(a / b for a, b in zip(plain, times, strict=True))
            for kernel, times in each.items()
        },
        "qualifying_s": qualifying,
        "float64_gap": float64_gap(case, kernels, device),
    }


def main(device: str = "cpu", description: str | None = __doc__) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kernel", nargs="+", default=[best_kernel(torch.device(device))])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="tracks or ideas")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for case in CASES:
        if options.only and not {case.track, case.idea} & set(options.only):
            continue
        rows.append(row := measure(case, options.kernel, options.repeats, device))
        figures = (f"{k} {row['lanes_ms'][k]:6.1f} ms {row['ratio'][k]:5.1f}×" for k in options.kernel)
        print(
            f"{case.track:9}{case.idea:17}plain {row['plain_ms']:4.0f} ms",
            *figures,
            f"qualifying {row['qualifying_s']:.1f} s",
            f"float64 gap {row['float64_gap']:.0e}",
            sep="   ",
            flush=True,
        )
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
