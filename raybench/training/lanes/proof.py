"""How an arm earns lanes: another run than the one recorded must replay as the reference loop trains it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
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
from raybench.training.lanes.machine import Lane, Strayed
from raybench.training.lanes.packs import Tick, lane_for, record, replay, shelf_of, stages_of
from raybench.training.lanes.patches import swapped
from raybench.training.lanes.refusal import Refused, hooks_line, users_line
from raybench.training.lanes.worth import check_data
from raybench.training.reference import train_run
from raybench.training.setup import Bench

RECORDED_SEED, REPLAYED_SEED = FIRST_TUNING_SEED, FIRST_TUNING_SEED + 1
MOST_RECORDINGS = 4
TOLERANCE = 1e-6
"""Relative, over a whole run in float64. Rounding alone gives about 1e-13."""
NORM_TOLERANCE = 0.02
"""Adam turns rounding into whole steps for a weight that has no effect, such as attention's key bias."""
FIRST_STEPS_TOLERANCE = 1e-3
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


def prove(bench: Bench, kernel: str, configs: Sequence[Config], tick: Tick) -> None:
    """Raise `Refused` unless each way through the arm's code that the configs take passes the checks."""
    if overrides(bench.idea, "fit"):
        raise Refused(f"{hooks_line(bench.idea)} replaces the gradient loop with `fit`")
    check_data(bench.task(RECORDED_SEED))
    with in_float64(bench) as exact:
        programs: list[Program] = []
        for config in configs:
            recorded = _given(exact, config, RECORDED_SEED)
            if len(programs) == MOST_RECORDINGS or any(_fits(program, recorded) for program in programs):
                continue
            program = record(exact, recorded, STAGES, tick)
            if not any(_same_code(program, other) for other in programs):
                _check(exact, kernel, program, _witness(exact, program, config, configs), tick)
            programs.append(program)
    _check_own_precision(bench, kernel, min(configs, key=lambda config: config.get("lr", 0)), tick)


def _check_own_precision(bench: Bench, kernel: str, config: Config, tick: Tick) -> None:
    """Float32 has code of its own in the kernel. Only a run's start can be compared, before rounding grows."""
    given = _given(bench, config, RECORDED_SEED)
    program = record(bench, given, STAGES, tick)
    expected = np.array(program.ledger.first_losses)
    lane = _lane(program, given, bench)
    replay(kernel, program, [lane], STAGES, bench.device, tick)
    losses = _kept(lane).view(np.float64)[program.ledger.losses[: len(expected)]]
    if not _close(losses, expected, FIRST_STEPS_TOLERANCE):
        raise Refused(f"{hooks_line(bench.idea)} gave another loss in lanes than in torch, in float32")
    shelf_of(bench).add(program)


def _lane(program: Program, given: Given, bench: Bench) -> Lane:
    lane = lane_for(program, given, bench.device)
    assert isinstance(lane, Lane)
    return lane


def _kept(lane: Lane) -> np.ndarray:
    if isinstance(lane.error, Strayed):
        raise Refused(f"{lane.error} branches on a tensor's value, or makes a shape from it")
    if lane.error:
        raise Refused(f"a replay raised {summary(lane.error)}") from lane.error
    assert lane.kept is not None
    return lane.kept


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


def _check(bench: Bench, kernel: str, program: Program, witness: Given, tick: Tick) -> None:
    runs = (witness, _Poisoned(witness.spec, witness.task), witness)
    first, poisoned, again = (_lane(program, given, bench) for given in runs)
    poisoned.numbers[:] = math.nan
    replay(kernel, program, [first], STAGES, bench.device, tick)
    result = program.ledger.result(witness, _kept(first), STAGES)
    try:
        expected = train_run(bench, witness.spec, score_test=True)
    except Exception as error:
        raise Refused(f"{users_line(error)} raised {summary(error)} in float64") from error
    if what := difference(result, expected, TOLERANCE, NORM_TOLERANCE):
        raise Refused(f"{hooks_line(bench.idea)} gave another {what} in lanes than in the reference loop")
    replay(kernel, program, [poisoned, again], STAGES, bench.device, tick)
    if difference(program.ledger.result(witness, _kept(again), STAGES), result, 0, 0):
        raise Refused(f"{hooks_line(bench.idea)} let NaN in one lane change another")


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
        elif not _close(one, other, norm_tolerance if name == "update_norm" else tolerance):
            return name
    return None


def _close(one: Any, other: Any, tolerance: float) -> bool:
    if np.shape(one) != np.shape(other):
        return False
    # A logged figure that should be zero is all rounding, so there is a floor.
    return np.allclose(one, other, rtol=tolerance, atol=tolerance * 1e-5, equal_nan=True)
