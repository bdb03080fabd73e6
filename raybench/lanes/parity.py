"""The parity check decides whether an arm qualifies for lanes.

It records one run, replays the program for a *test case* with another seed and other knobs, and compares
every stretch of it with what the reference loop does for that test case.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raybench.jobs import RunResult, RunSpec
from raybench.lanes.compile.compiler import Program
from raybench.lanes.kernels.interpreter import Lane
from raybench.lanes.lockstep import NORM_TOLERANCE, Lockstep, difference, refusal_for
from raybench.lanes.packs import (
    BATCHED,
    cache_of,
    interpreter_for,
    lane_for,
    record,
    record_stages,
    replay,
    stages_of,
)
from raybench.lanes.refusal import Refused, check_track, hooks_line
from raybench.lanes.run_inputs import InputKey, RunInputs
from raybench.lanes.size_limits import check_data
from raybench.lanes.trace.patches import swapped
from raybench.lanes.trace.tracing import Tick
from raybench.plugins.intervention import overrides
from raybench.plugins.space import Config
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.factory import RunFactory
from raybench.training.failures import reraise_hardware_fault
from raybench.training.reference import train_run

__all__ = ["NORM_TOLERANCE", "check_parity", "difference", "in_float64", "record_paths"]

RECORDED_SEED, REPLAYED_SEED = FIRST_TUNING_SEED, FIRST_TUNING_SEED + 1
FLOAT32_TOLERANCE, FLOAT64_TOLERANCE = 1e-4, 1e-6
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


def record_paths(factory: RunFactory, configs: Sequence[Config], tick: Tick) -> dict[Program, Config]:
    """Record a program for each path that the configs take through the arm's code, or raise `Refused`."""
    if overrides(factory.idea, "fit"):
        raise Refused(f"{hooks_line(factory.idea)} replaces the gradient loop with `fit`")
    check_track(factory.track)
    check_data(factory.seed_data(RECORDED_SEED))
    recorded: dict[Program, Config] = {}
    for config in configs:
        inputs = _inputs(factory, config, RECORDED_SEED)
        if not any(_fits(program, inputs) for program in recorded):
            # Only the first is sure to be checked.
            recorded[record(factory, inputs, STAGES, tick, for_checking=not recorded)] = config
    return recorded


def check_parity(
    factory: RunFactory,
    kernel: str,
    configs: Sequence[Config],
    tick: Tick,
    recorded: dict[Program, Config] | None = None,
) -> list[Program]:
    """Check the programs that `record_paths` gives, and cache and return them, or raise `Refused`."""
    parity, programs = _ParityCheck(factory, kernel, tick), list[Program]()
    for program, config in (recorded or record_paths(factory, configs, tick)).items():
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


@dataclass
class _ParityCheck:
    """The comparisons with the reference loop that one kernel must pass for each program of an arm."""

    factory: RunFactory
    kernel: str
    tick: Tick

    def check(self, program: Program, recorded: Config, test_case: RunInputs) -> None:
        """The checks that take least time come first."""
        result = self.replayed(program, test_case)
        configs = (recorded, test_case.spec.config)
        if not self.checked_in_float64(*map(self._shortened, configs), whole=False):
            self.checked_in_float64(*configs, whole=True)
        if difference(self.replayed(program, test_case, beside_nan=True), result, 0, 0):
            raise Refused(f"{hooks_line(self.factory.idea)} let NaN in one lane change another")
        self.in_lockstep(self.factory, program, test_case, FLOAT32_TOLERANCE).check()

    def _shortened(self, config: Config) -> Config:
        steps = self.factory.budget(config)
        return {**config, "epochs": 1} if steps is None else {**config, "steps": min(steps, SHORT_RUN_STEPS)}

    def checked_in_float64(self, recorded: Config, replayed: Config, *, whole: bool) -> bool:
        """Compare in float64 and return True, unless the code cannot run so, or cannot be shortened."""
        with in_float64(self.factory) as exact:
            try:
                inputs = _inputs(exact, recorded, RECORDED_SEED)
                program = record_stages(exact, inputs, STAGES, self.tick, for_checking=True)
                test_case = _inputs(exact, replayed, REPLAYED_SEED)
                lockstep = self.in_lockstep(exact, program, test_case, FLOAT64_TOLERANCE)
            except Exception as error:
                reraise_hardware_fault(error)
                if whole and _trains(exact, replayed):
                    raise
                return False
            try:
                lockstep.check()
            except Exception as error:
                reraise_hardware_fault(error)
                if isinstance(error, Refused) or _trains(exact, replayed):
                    raise
                return False
        return True

    def in_lockstep(
        self, factory: RunFactory, program: Program, test_case: RunInputs, tolerance: float
    ) -> Lockstep:
        interpreter = interpreter_for(self.kernel, program, 1, factory.device)
        return Lockstep(factory, interpreter, self._lane(program, test_case), STAGES, tolerance, self.tick)

    def _lane(self, program: Program, inputs: RunInputs) -> Lane:
        lane = lane_for(program, inputs, self.factory.device)
        if isinstance(lane, str):
            raise Refused(f"{lane} uses something in Python that changes with the seed")
        return lane

    def replayed(self, program: Program, inputs: RunInputs, *, beside_nan: bool = False) -> RunResult:
        lanes = [self._lane(program, inputs)]
        if beside_nan:
            lanes.insert(0, poisoned := self._lane(program, _Poisoned(inputs.spec, inputs.seed_data)))
            poisoned.numbers[program.symbolic[0]] = math.nan
            if self.kernel == BATCHED:
                # A lane with an error runs only the primitives, which alone could mix lanes. Torch's own
                # operations may assert on NaN, and on a GPU that leaves the process unusable.
                poisoned.error = FloatingPointError()
        replay(self.kernel, program, lanes, STAGES, self.factory.device, self.tick)
        if error := lanes[-1].error:
            raise refusal_for(error)
        assert lanes[-1].kept is not None
        return program.outputs.result(inputs, lanes[-1].kept, STAGES)


def _trains(factory: RunFactory, config: Config) -> bool:
    """Return whether the reference loop itself can make the test case's run."""
    try:
        train_run(factory, RunSpec("", config, REPLAYED_SEED), score_test=True)
    except Exception as error:
        reraise_hardware_fault(error)
        return False
    return True
