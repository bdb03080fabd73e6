"""This module trains a pack: it finds or records a program for each run, and replays the programs."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch

from raybench.errors import InputError
from raybench.jobs import RunResult, RunSpec
from raybench.lanes.compile.compiler import Program, compile_program
from raybench.lanes.compile.rules import RULES
from raybench.lanes.ir import Stage
from raybench.lanes.kernels.batched import BatchedInterpreter
from raybench.lanes.kernels.generators import LaneGenerators
from raybench.lanes.kernels.interpreter import GuardFailed, Interpreter, Lane
from raybench.lanes.kernels.library import library, library_or_error
from raybench.lanes.kernels.native import NativeInterpreter
from raybench.lanes.program_cache import ProgramCache
from raybench.lanes.refusal import Refused
from raybench.lanes.run_inputs import RunInputs
from raybench.lanes.size_limits import PACK_BYTES
from raybench.lanes.trace.tracing import Tick, trace
from raybench.plugins.intervention import overrides
from raybench.training.factory import RunFactory
from raybench.training.failures import reraise_hardware_fault, summary
from raybench.training.reference import train_run

NATIVE, BATCHED = "native", "batched"
WIDTH = 32
"""The most lanes that are replayed together."""

_CACHES: WeakKeyDictionary[RunFactory, ProgramCache] = WeakKeyDictionary()


def cache_of(factory: RunFactory) -> ProgramCache:
    return _CACHES.setdefault(factory, ProgramCache(factory.identity))


def best_kernel(device: torch.device) -> str:
    return NATIVE if device.type == "cpu" and library() else BATCHED


def no_native_kernel() -> InputError:
    """Return the error for a machine that lacks the sweep's kernel. It must not cost an arm its lanes."""
    return InputError(
        f"The native kernel of lanes cannot be built: {library_or_error()}.",
        "Give every node a working C compiler, or set CC=none on all, or give --engine reference.",
    )


def width_of(program: Program) -> int:
    """Return how many lanes of a program fit in the memory of one pack."""
    return min(WIDTH, PACK_BYTES // program.size)


def stages_of(*, score_test: bool, curve: bool, weights: bool = False) -> frozenset[Stage]:
    wanted = {Stage.TEST: score_test, Stage.CURVE: curve, Stage.WEIGHTS: weights}
    return frozenset(stage for stage in wanted if wanted[stage])


def record_stages(
    factory: RunFactory,
    inputs: RunInputs,
    stages: frozenset[Stage],
    tick: Tick,
    *,
    for_checking: bool = False,
) -> Program:
    """Trace one run with exactly these stages, and compile it. One that will be checked takes less time."""
    return compile_program(trace(factory, inputs, stages, RULES, tick, may_repeat=for_checking))


def record(
    factory: RunFactory,
    inputs: RunInputs,
    stages: frozenset[Stage],
    tick: Tick,
    *,
    for_checking: bool = False,
) -> Program:
    """Record a program for these stages. If it can, the program serves both tuning and confirmation."""
    more = stages_of(score_test=True, curve=not overrides(factory.idea, "predictor"))
    program = record_stages(factory, inputs, stages | more, tick, for_checking=for_checking)
    if program.serves(stages):
        return program
    return record_stages(factory, inputs, stages, tick, for_checking=for_checking)


def lane_for(program: Program, inputs: RunInputs, device: torch.device) -> Lane | str:
    """Return a lane that is ready to replay, or the line of the guard that this run fails."""
    values = program.formulas.evaluate(inputs)
    if isinstance(values, str):
        return values
    return Lane(inputs, program.numbers_from(values), LaneGenerators(inputs.spec.seed, device))


@lru_cache(2)
def _interpreter(kernel: str, program: Program, device: torch.device, width: int) -> Interpreter:
    return (
        NativeInterpreter(program, device) if kernel == NATIVE else BatchedInterpreter(program, device, width)
    )


def interpreter_for(kernel: str, program: Program, lanes: int, device: torch.device) -> Interpreter:
    # A GPU's libraries choose their order of summing by size, so there a program's width never changes.
    width = width_of(program)
    width = min(lanes, width) if kernel == BATCHED and device.type == "cpu" else width
    return _interpreter(kernel, program, device, width)


def replay(
    kernel: str,
    program: Program,
    lanes: Sequence[Lane],
    stages: frozenset[Stage],
    device: torch.device,
    tick: Tick,
) -> None:
    """Run a program for each lane, leaving either its kept bytes or its error on the lane."""
    interpreter_for(kernel, program, len(lanes), device).run(lanes, stages, tick)
    for lane in lanes:
        reraise_hardware_fault(lane.error)


class Pack:
    """A pack is a group of runs of one arm that are trained together as lanes.

    Each run is first tried on the cached programs. A run that fails a guard of every one is recorded itself,
    and the new program is then tried on the runs that remain.
    """

    def __init__(self, factory: RunFactory, kernel: str, stages: frozenset[Stage], tick: Tick) -> None:
        if kernel != BATCHED and kernel != best_kernel(factory.device):
            raise no_native_kernel()
        self.factory = factory
        self.kernel = kernel
        self.stages = stages
        self.tick = tick
        self._results: dict[RunInputs, RunResult] = {}

    def train(self, specs: Sequence[RunSpec]) -> list[RunResult]:
        runs = [RunInputs(spec, self.factory.seed_data(spec.seed)) for spec in specs]
        cache = cache_of(self.factory)
        for program in cache:
            if program.serves(self.stages):
                self._try(program, runs)
            if len(self._results) == len(runs):
                break
        for run in runs:
            if run in self._results:
                continue
            try:
                program = record(self.factory, run, self.stages, self.tick)
            except Refused as refusal:
                self._results[run] = self._diverged(run, refusal)
                continue
            cache.add(program)
            self._try(program, runs)
            if run not in self._results:
                self._results[run] = self._diverged(run, Refused("a branch turned on rounding"))
        return [self._results[run] for run in runs]

    def _try(self, program: Program, runs: Sequence[RunInputs]) -> None:
        device, started = self.factory.device, time.perf_counter()
        made = [lane_for(program, run, device) for run in runs if run not in self._results]
        lanes = [lane for lane in made if isinstance(lane, Lane)]
        if not lanes:
            return
        replay(self.kernel, program, lanes, self.stages, device, self.tick)
        seconds = (time.perf_counter() - started) / len(lanes)
        for lane in lanes:
            if lane.kept is not None:
                result = program.outputs.result(lane.inputs, lane.kept, self.stages)
                self._results[lane.inputs] = replace(result, seconds=seconds)
            elif lane.error and not isinstance(lane.error, GuardFailed):
                refusal = Refused(f"a run raised {summary(lane.error)}")
                self._results[lane.inputs] = self._diverged(lane.inputs, refusal)

    def _diverged(self, run: RunInputs, refusal: Refused) -> RunResult:
        """Return a run's result if the reference loop finds that it diverges, and otherwise raise `refusal`.

        Solvers and assertions raise errors on NaN, and that is no reason to refuse lanes to the whole arm.
        """
        reraise_hardware_fault(refusal)
        self.tick()
        try:
            score_test, curve = Stage.TEST in self.stages, Stage.CURVE in self.stages
            result = train_run(self.factory, run.spec, score_test=score_test, curve=curve)
        except Exception as error:
            reraise_hardware_fault(error)
            raise refusal from None
        if result.status == "ok":
            raise refusal
        return result
