"""Training a pack: finding each run a program that it is sure to follow, and replaying it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch

from raybench.jobs import RunResult, RunSpec
from raybench.lanes.batched import Batched
from raybench.lanes.compiler import Program
from raybench.lanes.given import Given
from raybench.lanes.library import library
from raybench.lanes.machine import Lane, Machine, Strayed
from raybench.lanes.native import Native
from raybench.lanes.randomness import Streams
from raybench.lanes.recording import Stage
from raybench.lanes.refusal import Refused
from raybench.lanes.shelf import Shelf
from raybench.lanes.tracing import trace
from raybench.plugins.intervention import overrides
from raybench.training.factory import RunFactory
from raybench.training.failures import summary
from raybench.training.reference import train_run

NATIVE, BATCHED = "native", "batched"
WIDTH = 32
"""The most lanes that are replayed together."""

Tick = Callable[[], None]

_SHELVES: WeakKeyDictionary[RunFactory, Shelf] = WeakKeyDictionary()


def shelf_of(factory: RunFactory) -> Shelf:
    return _SHELVES.setdefault(factory, Shelf(factory.identity))


def best_kernel(device: torch.device) -> str:
    return NATIVE if device.type == "cpu" and library() else BATCHED


def stages_of(*, score_test: bool, curve: bool, weights: bool = False) -> frozenset[Stage]:
    wanted = {Stage.TEST: score_test, Stage.CURVE: curve, Stage.WEIGHTS: weights}
    return frozenset(stage for stage in wanted if wanted[stage])


def record(factory: RunFactory, given: Given, stages: frozenset[Stage], tick: Tick) -> Program:
    """A program for these stages. Where it can, it serves tuning and confirmation alike."""
    program = trace(
        factory,
        given,
        stages | stages_of(score_test=True, curve=not overrides(factory.idea, "predictor")),
        tick,
    )
    return program if program.serves(stages) else trace(factory, given, stages, tick)


def lane_for(program: Program, given: Given, device: torch.device) -> Lane | str:
    """A lane ready to replay, or the line at which this run's Python would go another way."""
    values = program.formulas.evaluate(given)
    if isinstance(values, str):
        return values
    return Lane(given, program.numbers_from(values), Streams(given.spec.seed, device))


@lru_cache(2)
def _machine(kernel: str, program: Program, device: torch.device, width: int) -> Machine:
    return Native(program, device) if kernel == NATIVE else Batched(program, device, width)


def replay(
    kernel: str,
    program: Program,
    lanes: Sequence[Lane],
    stages: frozenset[Stage],
    device: torch.device,
    tick: Tick,
) -> None:
    # A GPU's libraries choose their order of summing by size, so there the width never changes.
    width = min(len(lanes), WIDTH) if kernel == BATCHED and device.type == "cpu" else WIDTH
    _machine(kernel, program, device, width).run(lanes, stages, tick)


class Pack:
    def __init__(self, factory: RunFactory, kernel: str, stages: frozenset[Stage], tick: Tick) -> None:
        if kernel != BATCHED and kernel != best_kernel(factory.device):
            raise Refused(f"the {kernel} kernel cannot be built on this machine: it needs a C compiler")
        self.factory = factory
        self.kernel = kernel
        self.stages = stages
        self.tick = tick
        self._results: dict[Given, RunResult] = {}

    def train(self, specs: Sequence[RunSpec]) -> list[RunResult]:
        runs = [Given(spec, self.factory.seed_data(spec.seed)) for spec in specs]
        shelf = shelf_of(self.factory)
        for program in shelf:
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
            shelf.add(program)
            self._try(program, runs)
            if run not in self._results:
                self._results[run] = self._diverged(run, Refused("a branch turned on rounding"))
        return [self._results[run] for run in runs]

    def _try(self, program: Program, runs: Sequence[Given]) -> None:
        device, started = self.factory.device, time.perf_counter()
        made = [lane_for(program, run, device) for run in runs if run not in self._results]
        lanes = [lane for lane in made if isinstance(lane, Lane)]
        if not lanes:
            return
        replay(self.kernel, program, lanes, self.stages, device, self.tick)
        seconds = (time.perf_counter() - started) / len(lanes)
        for lane in lanes:
            if lane.kept is not None:
                result = program.ledger.result(lane.given, lane.kept, self.stages)
                self._results[lane.given] = replace(result, seconds=seconds)
            elif lane.error and not isinstance(lane.error, Strayed):
                refusal = Refused(f"a run raised {summary(lane.error)}")
                self._results[lane.given] = self._diverged(lane.given, refusal)

    def _diverged(self, run: Given, refusal: Refused) -> RunResult:
        """Solvers and checks choke on NaN, and that is only divergence. The reference loop can tell."""
        self.tick()
        try:
            wanted = {"score_test": Stage.TEST in self.stages, "curve": Stage.CURVE in self.stages}
            result = train_run(self.factory, run.spec, **wanted)
        except Exception:
            raise refusal from None
        if result.status == "ok":
            raise refusal
        return result
