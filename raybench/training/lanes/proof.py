"""How an arm earns lanes: another run than the one recorded must replay as the reference loop trains it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raybench.plugins.intervention import overrides
from raybench.plugins.space import Config
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.failures import summary
from raybench.training.jobs import RunResult, RunSpec
from raybench.training.lanes.compiler import Program
from raybench.training.lanes.given import Given, Source
from raybench.training.lanes.machine import Strayed
from raybench.training.lanes.packs import Tick, lane_for, record, replay, shelf_of, stages_of
from raybench.training.lanes.patches import swapped
from raybench.training.lanes.refusal import Refused, hooks_line
from raybench.training.lanes.tracing import trace
from raybench.training.lanes.worth import check_data
from raybench.training.reference import train_run
from raybench.training.setup import Bench

RECORDED_SEED, REPLAYED_SEED = FIRST_TUNING_SEED, FIRST_TUNING_SEED + 1
TOLERANCE = 1e-6
"""Relative, over a whole run in float64. Rounding alone gives about 1e-13."""
NORM_TOLERANCE = 0.02
"""Adam turns rounding into whole steps for a weight that has no effect, such as attention's key bias."""
FLOAT32_TOLERANCE = 1e-4
FIRST_EPOCH_TOLERANCE = 2e-3
"""Float32 has code of its own in the native kernel, for which float64 cannot vouch."""
STAGES = stages_of(score_test=True, curve=False)


@contextmanager
def in_float64(bench: Bench) -> Iterator[Bench]:
    """The same arm in double precision, even where its code leaves the type unsaid or calls `.float()`."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with swapped(Tensor, "float", Tensor.double):
            yield Bench(bench.track, bench.idea, str(bench.device), torch.float64)
    finally:
        torch.set_default_dtype(before)


def prove(bench: Bench, kernel: str, configs: Sequence[Config], tick: Tick) -> list[Program]:
    """A program for each way that the configs take through the arm's code, or `Refused` if one fails."""
    if overrides(bench.idea, "fit"):
        raise Refused(f"{hooks_line(bench.idea)} replaces the gradient loop with `fit`")
    check_data(bench.task(RECORDED_SEED))
    proof, programs = _Proof(bench, kernel, tick), list[Program]()
    for config in configs:
        recorded = _given(bench, config, RECORDED_SEED)
        if not any(_fits(program, recorded) for program in programs):
            program = record(bench, recorded, STAGES, tick)
            if not any(_same_code(program, other) for other in programs):
                proof.check(program, config, _witness(bench, program, config, configs))
            programs.append(program)
    for program in programs:
        shelf_of(bench).add(program)
    return programs


def _given(bench: Bench, config: Config, seed: int) -> Given:
    return Given(RunSpec("", config, seed), bench.task(seed))


def _fits(program: Program, given: Given) -> bool:
    return not isinstance(program.formulas.evaluate(given), str)


def _same_code(one: Program, other: Program) -> bool:
    """Programs that differ only in their numbers need one check between them."""
    return [[s.name for s in r] for r in one.routines] == [[s.name for s in r] for r in other.routines]


def _witness(bench: Bench, program: Program, own: Config, configs: Sequence[Config]) -> Given:
    """Another seed and, if the program allows, other knobs. The lowest rate keeps rounding from growing."""
    gentle = {"lr": min(float(config["lr"]) for config in configs)} if "lr" in own else {}
    for config in (*({**other, **gentle} for other in reversed(configs)), own):
        if _fits(program, witness := _given(bench, config, REPLAYED_SEED)):
            return witness
    raise Refused(f"{program.formulas.evaluate(witness)} uses something in Python that changes with the seed")


class _Poisoned(Given):
    def __getitem__(self, source: Source) -> Any:
        value = super().__getitem__(source)
        return value * math.nan if isinstance(value, Tensor) and value.is_floating_point() else value


class _NoFloat64(Exception):
    """The reference loop itself cannot run this code in float64."""


@dataclass
class _Proof:
    bench: Bench
    kernel: str
    tick: Tick

    def check(self, program: Program, recorded: Config, witness: Given) -> None:
        result = self.replayed(program, witness)
        if difference(self.replayed(program, witness, beside_nan=True), result, 0, 0):
            raise Refused(f"{hooks_line(self.bench.idea)} let NaN in one lane change another")
        expected = train_run(self.bench, witness.spec, score_test=True)
        doubt = difference(result, expected, FLOAT32_TOLERANCE, NORM_TOLERANCE)
        first_losses = [each.curves.get("train_loss", ([], []))[1][:1] for each in (result, expected)]
        if _close(first_losses[0], first_losses[1], FIRST_EPOCH_TOLERANCE):
            configs = (recorded, witness.spec.config)
            if not doubt:
                with suppress(Refused, _NoFloat64):
                    if not self.differs_in_float64(*({**config, "epochs": 1} for config in configs)):
                        return
            # Rounding can grow in float32 until it looks like a fault. A whole run in float64 settles it.
            with suppress(_NoFloat64):
                doubt = self.differs_in_float64(*configs)
        if doubt:
            line = hooks_line(self.bench.idea)
            raise Refused(f"{line} gave another {doubt} in lanes than in the reference loop")

    def differs_in_float64(self, recorded: Config, replayed: Config) -> str | None:
        with in_float64(self.bench) as exact:
            try:
                witness = _given(exact, replayed, REPLAYED_SEED)
                expected = train_run(exact, witness.spec, score_test=True)
            except Exception as error:
                raise _NoFloat64 from error
            program = trace(exact, _given(exact, recorded, RECORDED_SEED), STAGES, self.tick)
            return difference(self.replayed(program, witness), expected, TOLERANCE, NORM_TOLERANCE)

    def replayed(self, program: Program, given: Given, *, beside_nan: bool = False) -> RunResult:
        lanes = []
        for run in [_Poisoned(given.spec, given.task), given] if beside_nan else [given]:
            lane = lane_for(program, run, self.bench.device)
            if isinstance(lane, str):
                raise Refused(f"{lane} uses something in Python that changes with the seed")
            lanes.append(lane)
        for poisoned in lanes[:-1]:
            poisoned.numbers[:] = math.nan
        replay(self.kernel, program, lanes, STAGES, self.bench.device, self.tick)
        kept, error = lanes[-1].kept, lanes[-1].error
        if isinstance(error, Strayed):
            raise Refused(f"{error} branches on a tensor's value, or makes a shape from it")
        if error:
            raise Refused(f"a replay raised {summary(error)}") from error
        assert kept is not None
        return program.ledger.result(given, kept, STAGES)


def difference(result: RunResult, expected: RunResult, tolerance: float, norm_tolerance: float) -> str | None:
    """The first thing in which two results disagree."""
    ours, theirs = (asdict(replace(each, seconds=0, weights=None)) for each in (result, expected))
    for figures in (ours, theirs):
        for name, (steps, values) in figures.pop("curves").items():
            figures[f"curve of {name}"], figures[f"length of {name}"] = values, tuple(steps)
    for name in {**theirs, **ours}:
        one, other = ours.get(name), theirs.get(name)
        if not (isinstance(one, float | list) and isinstance(other, float | list)):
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
