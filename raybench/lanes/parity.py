"""The parity check decides whether an arm qualifies for lanes.

It records one run, replays the program for a *test case* with another seed and other knobs, and compares the
result with what the reference loop gives for that test case.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raybench.jobs import RunResult, RunSpec
from raybench.lanes.compile.compiler import Program
from raybench.lanes.kernels.interpreter import GuardFailed
from raybench.lanes.packs import BATCHED, Tick, cache_of, lane_for, record, record_stages, replay, stages_of
from raybench.lanes.refusal import Refused, check_track, hooks_line
from raybench.lanes.run_inputs import InputKey, RunInputs
from raybench.lanes.size_limits import check_data
from raybench.lanes.trace.patches import swapped
from raybench.plugins.intervention import overrides
from raybench.plugins.space import Config
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.factory import RunFactory
from raybench.training.failures import reraise_hardware_fault, summary
from raybench.training.reference import train_run

RECORDED_SEED, REPLAYED_SEED = FIRST_TUNING_SEED, FIRST_TUNING_SEED + 1
TOLERANCE = 1e-6
"""Relative, over a whole run in float64. Rounding alone gives about 1e-13."""
NORM_TOLERANCE = 0.02
"""Adam turns rounding into whole steps for a weight that has no effect, such as attention's key bias."""
FLOAT32_TOLERANCE = 1e-4
FIRST_EPOCH_TOLERANCE = 2e-3
"""Float32 has code of its own in the native kernel, for which float64 cannot vouch."""
SHORT_RUN_STEPS = 16
STAGES = stages_of(score_test=True, curve=False)


@contextmanager
def in_float64(factory: RunFactory) -> Iterator[RunFactory]:
    """Yield the same arm in double precision, even where its code names no type or calls `.float()`."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with swapped(Tensor, "float", Tensor.double):
            yield RunFactory(factory.track, factory.idea, str(factory.device), torch.float64, factory.shared)
    finally:
        torch.set_default_dtype(before)


def check_parity(factory: RunFactory, kernel: str, configs: Sequence[Config], tick: Tick) -> list[Program]:
    """Record and check a program for each path that the configs take through the arm's code.

    It returns the programs, which it also caches, or raises `Refused` if any of them fails.
    """
    if overrides(factory.idea, "fit"):
        raise Refused(f"{hooks_line(factory.idea)} replaces the gradient loop with `fit`")
    check_track(factory.track)
    check_data(factory.seed_data(RECORDED_SEED))
    parity, programs = _ParityCheck(factory, kernel, tick), list[Program]()
    for config in configs:
        recorded = _inputs(factory, config, RECORDED_SEED)
        if not any(_fits(program, recorded) for program in programs):
            program = record(factory, recorded, STAGES, tick)
            if not any(_same_code(program, other) for other in programs):
                parity.check(program, config, _test_case(factory, program, config, configs))
            programs.append(program)
    for program in programs:
        cache_of(factory).add(program)
    return programs


def _inputs(factory: RunFactory, config: Config, seed: int) -> RunInputs:
    return RunInputs(RunSpec("", config, seed), factory.seed_data(seed))


def _fits(program: Program, inputs: RunInputs) -> bool:
    return not isinstance(program.formulas.evaluate(inputs), str)


def _same_code(one: Program, other: Program) -> bool:
    """Programs that differ only in their numbers need one check between them."""
    return [[s.name for s in r] for r in one.routines] == [[s.name for s in r] for r in other.routines]


def _test_case(factory: RunFactory, program: Program, own: Config, configs: Sequence[Config]) -> RunInputs:
    """Choose the run to replay: another seed and, if the program's guards allow, other knobs.

    It takes the lowest learning rate, at which rounding errors grow least.
    """
    gentle = {"lr": min(float(config["lr"]) for config in configs)} if "lr" in own else {}
    for config in (*({**other, **gentle} for other in reversed(configs)), own):
        if _fits(program, test_case := _inputs(factory, config, REPLAYED_SEED)):
            return test_case
    raise Refused(
        f"{program.formulas.evaluate(test_case)} uses something in Python that changes with the seed"
    )


class _Poisoned(RunInputs):
    """Inputs in which every real tensor is NaN, to show that one lane cannot affect another."""

    def __getitem__(self, source: InputKey) -> Any:
        value = super().__getitem__(source)
        return value * math.nan if isinstance(value, Tensor) and value.is_floating_point() else value


class _NoFloat64(Exception):
    """The reference loop itself cannot run this code in float64."""


@dataclass
class _ParityCheck:
    """The comparisons with the reference loop that one kernel must pass for each program of an arm."""

    factory: RunFactory
    kernel: str
    tick: Tick

    def check(self, program: Program, recorded: Config, test_case: RunInputs) -> None:
        result = self.replayed(program, test_case)
        if difference(self.replayed(program, test_case, beside_nan=True), result, 0, 0):
            raise Refused(f"{hooks_line(self.factory.idea)} let NaN in one lane change another")
        expected = train_run(self.factory, test_case.spec, score_test=True)
        doubt = difference(result, expected, FLOAT32_TOLERANCE, NORM_TOLERANCE)
        first_losses = [each.curves.get("train_loss", ([], []))[1][:1] for each in (result, expected)]
        if _close(first_losses[0], first_losses[1], FIRST_EPOCH_TOLERANCE):
            configs = (recorded, test_case.spec.config)
            if not doubt:
                with suppress(Refused, _NoFloat64):
                    if not self.differs_in_float64(*map(self._shortened, configs)):
                        return
            # Rounding can grow in float32 until it looks like a fault. A whole run in float64 settles it.
            with suppress(_NoFloat64):
                doubt = self.differs_in_float64(*configs)
        if doubt:
            line = hooks_line(self.factory.idea)
            raise Refused(f"{line} gave another {doubt} in lanes than in the reference loop")

    def _shortened(self, config: Config) -> Config:
        steps = self.factory.budget(config)
        return {**config, "epochs": 1} if steps is None else {**config, "steps": min(steps, SHORT_RUN_STEPS)}

    def differs_in_float64(self, recorded: Config, replayed: Config) -> str | None:
        with in_float64(self.factory) as exact:
            try:
                test_case = _inputs(exact, replayed, REPLAYED_SEED)
                expected = train_run(exact, test_case.spec, score_test=True)
            except Exception as error:
                reraise_hardware_fault(error)
                raise _NoFloat64 from error
            program = record_stages(exact, _inputs(exact, recorded, RECORDED_SEED), STAGES, self.tick)
            return difference(self.replayed(program, test_case), expected, TOLERANCE, NORM_TOLERANCE)

    def replayed(self, program: Program, inputs: RunInputs, *, beside_nan: bool = False) -> RunResult:
        lanes = []
        for run in [_Poisoned(inputs.spec, inputs.seed_data), inputs] if beside_nan else [inputs]:
            lane = lane_for(program, run, self.factory.device)
            if isinstance(lane, str):
                raise Refused(f"{lane} uses something in Python that changes with the seed")
            lanes.append(lane)
        for poisoned in lanes[:-1]:
            poisoned.numbers[:] = math.nan
            if self.kernel == BATCHED:
                # A lane with an error runs only the primitives, which alone could mix lanes. Torch's own
                # operations may assert on NaN, and on a GPU that leaves the process unusable.
                poisoned.error = FloatingPointError()
        replay(self.kernel, program, lanes, STAGES, self.factory.device, self.tick)
        kept, error = lanes[-1].kept, lanes[-1].error
        if isinstance(error, GuardFailed):
            raise Refused(f"{error} branches on a tensor's value, or makes a shape from it")
        if error:
            raise Refused(f"a replay raised {summary(error)}") from error
        assert kept is not None
        return program.outputs.result(inputs, kept, STAGES)


def difference(result: RunResult, expected: RunResult, tolerance: float, norm_tolerance: float) -> str | None:
    """Return the name of the first field in which two results disagree, or None if they agree.

    Arithmetic is left out, since lanes record plain forms of fused operations, which count differently.
    """
    ours, theirs = (asdict(replace(each, seconds=0, weights=None, flops=None)) for each in (result, expected))
    for figures in (ours, theirs):
        for name, (steps, values) in figures.pop("curves").items():
            figures[f"curve of {name}"], figures[f"length of {name}"] = values, tuple(steps)
        further = figures.pop("metrics") or {}
        figures.update({f"further metric {name}": value for name, value in further.items()})
    for name in {**theirs, **ours}:
        one, other = ours.get(name), theirs.get(name)
        if name == "data_sources" or not (isinstance(one, float | list) and isinstance(other, float | list)):
            if one != other:
                return name
        elif not _close(one, other, norm_tolerance if name in ("update_norm", "weight_norm") else tolerance):
            return name
    return None


def _close(one: Any, other: Any, tolerance: float) -> bool:
    if np.shape(one) != np.shape(other):
        return False
    # A logged figure that should be zero is all rounding, so there is a floor.
    return np.allclose(one, other, rtol=tolerance, atol=tolerance * 1e-5, equal_nan=True)
