"""How an arm earns lanes: another run than the one recorded must replay as the reference loop trains it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raybench.jobs import RunResult, RunSpec
from raybench.lanes.compiler import Program
from raybench.lanes.given import Given, Source
from raybench.lanes.machine import Strayed
from raybench.lanes.packs import Tick, lane_for, record, replay, shelf_of, stages_of
from raybench.lanes.patches import swapped
from raybench.lanes.refusal import Refused, hooks_line
from raybench.lanes.tracing import trace
from raybench.lanes.worth import check_data
from raybench.plugins.intervention import overrides
from raybench.plugins.space import Config
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.factory import RunFactory
from raybench.training.failures import summary
from raybench.training.reference import train_run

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
def in_float64(factory: RunFactory) -> Iterator[RunFactory]:
    """The same arm in double precision, even where its code leaves the type unsaid or calls `.float()`."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with swapped(Tensor, "float", Tensor.double):
            yield RunFactory(factory.track, factory.idea, str(factory.device), torch.float64)
    finally:
        torch.set_default_dtype(before)


def prove(factory: RunFactory, kernel: str, configs: Sequence[Config], tick: Tick) -> list[Program]:
    """A program for each way that the configs take through the arm's code, or `Refused` if one fails."""
    if overrides(factory.idea, "fit"):
        raise Refused(f"{hooks_line(factory.idea)} replaces the gradient loop with `fit`")
    check_data(factory.seed_data(RECORDED_SEED))
    proof, programs = _Proof(factory, kernel, tick), list[Program]()
    for config in configs:
        recorded = _given(factory, config, RECORDED_SEED)
        if not any(_fits(program, recorded) for program in programs):
            program = record(factory, recorded, STAGES, tick)
            if not any(_same_code(program, other) for other in programs):
                proof.check(program, config, _witness(factory, program, config, configs))
            programs.append(program)
    for program in programs:
        shelf_of(factory).add(program)
    return programs


def _given(factory: RunFactory, config: Config, seed: int) -> Given:
    return Given(RunSpec("", config, seed), factory.seed_data(seed))


def _fits(program: Program, given: Given) -> bool:
    return not isinstance(program.formulas.evaluate(given), str)


def _same_code(one: Program, other: Program) -> bool:
    """Programs that differ only in their numbers need one check between them."""
    return [[s.name for s in r] for r in one.routines] == [[s.name for s in r] for r in other.routines]


def _witness(factory: RunFactory, program: Program, own: Config, configs: Sequence[Config]) -> Given:
    """Another seed and, if the program allows, other knobs. The lowest rate keeps rounding from growing."""
    gentle = {"lr": min(float(config["lr"]) for config in configs)} if "lr" in own else {}
    for config in (*({**other, **gentle} for other in reversed(configs)), own):
        if _fits(program, witness := _given(factory, config, REPLAYED_SEED)):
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
    factory: RunFactory
    kernel: str
    tick: Tick

    def check(self, program: Program, recorded: Config, witness: Given) -> None:
        result = self.replayed(program, witness)
        if difference(self.replayed(program, witness, beside_nan=True), result, 0, 0):
            raise Refused(f"{hooks_line(self.factory.idea)} let NaN in one lane change another")
        expected = train_run(self.factory, witness.spec, score_test=True)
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
            line = hooks_line(self.factory.idea)
            raise Refused(f"{line} gave another {doubt} in lanes than in the reference loop")

    def differs_in_float64(self, recorded: Config, replayed: Config) -> str | None:
        with in_float64(self.factory) as exact:
            try:
                witness = _given(exact, replayed, REPLAYED_SEED)
                expected = train_run(exact, witness.spec, score_test=True)
            except Exception as error:
                raise _NoFloat64 from error
            program = trace(exact, _given(exact, recorded, RECORDED_SEED), STAGES, self.tick)
            return difference(self.replayed(program, witness), expected, TOLERANCE, NORM_TOLERANCE)

    def replayed(self, program: Program, given: Given, *, beside_nan: bool = False) -> RunResult:
        lanes = []
        for run in [_Poisoned(given.spec, given.seed_data), given] if beside_nan else [given]:
            lane = lane_for(program, run, self.factory.device)
            if isinstance(lane, str):
                raise Refused(f"{lane} uses something in Python that changes with the seed")
            lanes.append(lane)
        for poisoned in lanes[:-1]:
            poisoned.numbers[:] = math.nan
        replay(self.kernel, program, lanes, STAGES, self.factory.device, self.tick)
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
