"""Runs a second on one core: a pack of lanes in a warm worker, against a plain PyTorch loop and against JAX.

    python benchmarks/training.py [--kernel native batched] [--repeats 3] [--only tabular] [--json FILE]

Each pack has seeds that the worker has not seen, so all sides pay for drawing data, initialising and scoring.
On a CPU the times are those of the processor. Qualifying is given in runs of the reference loop. Each case is
also trained in float64, where lanes must match the reference loop and the plain loop.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from itertools import count, islice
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
from raybench.plugins.loading import load_file
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

PACK, PLAIN_RUNS = 32, 3
LONG_PACK, LONG_STEPS_IN_FLOAT64 = 4, 80
"""A run of thousands of steps needs fewer repeats, and would be chaotic even in float64."""
JAX_WIDTHS = (32, 1)
"""The numbers of runs under `vmap` that are timed. One run at a time stays in the cache."""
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


@cache
def published(name: str) -> Any:
    """Return one of the MNIST-1D paper's models, as an idea."""
    ideas = load_file(Path(__file__).parents[1] / "examples" / "mnist1d_models.py")
    return next(idea for idea in ideas if idea.__name__ == name)


def with_published_model(name: str) -> Changes:
    return Changes(model=lambda *_: nn.Sequential(*published(name)().layers()), constant_rate=True)


class Case(NamedTuple):
    track: str
    idea: str = "baseline"
    changes: Changes = Changes()
    knobs: dict[str, float] = {}

    @property
    def config(self) -> Any:
        return {"lr": 0.01, "weight_decay": 1e-3, **self.knobs}

    @property
    def is_long(self) -> bool:
        return "steps" in self.knobs

    def factory(self, device: str = "cpu") -> RunFactory:
        find = published if self.track == "mnist1d" else partial(builtin, "interventions")
        idea = rb.Intervention if self.idea == "baseline" else find(self.idea)
        return RunFactory(builtin("tracks", self.track), idea, device)


MNIST_1D = [
    Case("mnist1d", name, with_published_model(name), {"weight_decay": 0.0, "steps": 6000})
    for name in ("Mlp", "Cnn")
]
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
    *MNIST_1D,
]


def pack(factory: RunFactory, kernel: str, config: Any, seeds: list[int]) -> list[RunResult]:
    specs = [RunSpec("", config, seed) for seed in seeds]
    return lanes.train_pack(factory, kernel, specs, score_test=True, curve=False, tick=lambda: None)


def seconds(device: str, work: Callable[..., Any], *arguments: Any) -> float:
    """Both sides end by reading a result, so a GPU has finished too."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    started = clock()
    work(*arguments)
    return clock() - started


@contextmanager
def torchs_defaults() -> Iterator[None]:
    """On a GPU raybench pays for deterministic algorithms, and a plain loop would not."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(before, warn_only=True)


def float64_gap(case: Case, kernels: list[str], device: str) -> float:
    """The largest relative difference in the test metric, on a run other than the one recorded."""
    gaps, config = [], {**case.config, "steps": LONG_STEPS_IN_FLOAT64} if case.is_long else case.config
    with in_float64(case.factory(device)) as exact:
        reference = train_run(exact, RunSpec("", config, 1), score_test=True)
        plain = plain_run(case.track, case.changes, config, 1, device)
        for kernel in kernels:
            result: Any = pack(exact, kernel, config, [0, 1])[1]
            if what := difference(result, reference, PARITY, NORM_TOLERANCE):
                sys.exit(f"{case.idea} on {case.track}: {kernel} lanes gave another {what} in float64")
            gaps += [abs(result.test_metric / other - 1) for other in (reference.test_metric, plain)]
    if max(gaps) > PARITY:
        sys.exit(f"{case.idea} on {case.track}: the plain loop trains another run")
    return max(gaps)


def qualify(factory: RunFactory, config: Any) -> None:
    if reason := lanes.qualify(factory, [config]).reason:
        sys.exit(f"lanes were refused: {reason}")


def median_ratio(slow: list[float], fast: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def ratio_range(slow: list[float], fast: list[float]) -> str:
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{min(ratios):.2f}–{max(ratios):.2f}"


def measure(case: Case, kernels: list[str], repeats: int, device: str = "cpu") -> dict[str, Any]:
    # The reference loop counts its arithmetic on some even seeds, which would slow it.
    seeds, config, timed = count(101, 2), case.config, partial(seconds, device)
    width, plain_runs = (LONG_PACK, 1) if case.is_long else (PACK, PLAIN_RUNS)
    warming = {**config, "steps": LONG_STEPS_IN_FLOAT64} if case.is_long else config
    with torchs_defaults():
        plain_run(case.track, case.changes, warming, 0, device)
    qualify(case.factory(device), warming)
    times: dict[str, list[float]] = {name: [] for name in ("plain", "reference", "qualifying", *kernels)}
    for _ in range(repeats):
        factory, spec = case.factory(device), RunSpec("", config, next(seeds))
        times["reference"].append(timed(partial(train_run, score_test=True), case.factory(device), spec))
        times["qualifying"].append(timed(qualify, factory, config))
        runs = [(case.track, case.changes, config, seed, device) for seed in islice(seeds, plain_runs)]
        with torchs_defaults():
            times["plain"].append(statistics.mean(timed(plain_run, *run) for run in runs))
        for kernel in kernels:
            if kernel == "batched":
                pack(factory, kernel, config, [0] * width)
            times[kernel].append(timed(pack, factory, kernel, config, [*islice(seeds, width)]) / width)
    return {
        "track": case.track,
        "idea": case.idea,
        "plain_ms": 1e3 * statistics.median(times["plain"]),
        "lanes_ms": {kernel: 1e3 * statistics.median(times[kernel]) for kernel in kernels},
        "ratio": {kernel: median_ratio(times["plain"], times[kernel]) for kernel in kernels},
        "range": {kernel: ratio_range(times["plain"], times[kernel]) for kernel in kernels},
        "qualifying_s": statistics.median(times["qualifying"]),
        "qualifying_runs": median_ratio(times["qualifying"], times["reference"]),
        "float64_gap": float64_gap(case, kernels, device),
    }


def against_jax(case: Case, kernel: str, repeats: int) -> dict[str, Any]:
    """Time warm JAX beside warm lanes, and see that both reach the same error."""
    from training_jax import compiled

    factory, seeds, timed = case.factory(), count(100), partial(seconds, "cpu")
    sides = {"lanes": lambda seeds: [run.test_metric for run in pack(factory, kernel, case.config, seeds)]}
    first = {"lanes": timed(qualify, factory, case.config)}
    for width in JAX_WIDTHS:
        started = time.process_time()
        sides[f"jax, width {width}"] = compiled(width, case.config)
        first[f"jax, width {width}"] = time.process_time() - started
    errors = {name: statistics.mean(train([*range(PACK)])) for name, train in sides.items()}
    if max(errors.values()) > 1.05 * min(errors.values()):
        sys.exit(f"JAX trains another task, since the mean test errors are {errors}")
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, train in sides.items():
            times[name].append(timed(train, [*islice(seeds, PACK)]) / PACK)
    return {
        name: {
            "ms": 1e3 * statistics.median(times[name]),
            "ratio": median_ratio(times[name], times["lanes"]),
            "range": ratio_range(times[name], times["lanes"]),
            "first_s": first[name],
            "test_error": errors[name],
        }
        for name in sides
    }


def main(device: str = "cpu", description: str | None = __doc__) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kernel", nargs="+", default=[best_kernel(torch.device(device))])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="tracks or ideas")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if device == "cpu" and hasattr(os, "sched_setaffinity"):  # JAX has no other limit on its threads.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows = []
    for case in CASES:
        if options.only and not {case.track, case.idea} & set(options.only):
            continue
        rows.append(row := measure(case, options.kernel, options.repeats, device))
        figures = (
            f"{k} {row['lanes_ms'][k]:6.1f} ms {row['ratio'][k]:5.1f}× ({row['range'][k]})"
            for k in options.kernel
        )
        print(
            f"{case.track:9}{case.idea:17}plain {row['plain_ms']:4.0f} ms",
            *figures,
            f"qualifying {row['qualifying_s']:.1f} s, {row['qualifying_runs']:.1f} runs",
            f"float64 gap {row['float64_gap']:.0e}",
            sep="   ",
            flush=True,
        )
        if case == CASES[0] and device == "cpu":
            row["jax"] = against_jax(case, options.kernel[0], options.repeats) if find_spec("jax") else {}
            for name, side in row["jax"].items():
                print(
                    f"{'':9}{name:17}warm {side['ms']:5.1f} ms, {side['ratio']:.2f}× the time of lanes",
                    f"({side['range']})",
                    f"before the first run {side['first_s']:.1f} s",
                    f"test error {side['test_error']:.3f}",
                    sep="   ",
                )
            if not row["jax"]:
                print("JAX is left out: pip install 'raybench[bench]'")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
