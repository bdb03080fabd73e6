"""This module replays a lane in step with the reference loop, and compares the two after every stretch.

Training is chaotic: over thousands of steps, two correct implementations drift apart as two seeds do. So
after each stretch the lane takes over the reference loop's state, and rounding has only a few steps to grow.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raybench.jobs import RunResult
from raybench.lanes.ir import Kept, Stage
from raybench.lanes.jitter import Jitter
from raybench.lanes.kernels.interpreter import GuardFailed, Interpreter, Lane
from raybench.lanes.output_layout import Stretch
from raybench.lanes.refusal import Refused, hooks_line
from raybench.lanes.run_state import StatePath, StretchMeter
from raybench.lanes.trace.randomness import global_generators
from raybench.plugins.run import Run
from raybench.training.factory import RunFactory
from raybench.training.failures import reraise_hardware_fault, summary
from raybench.training.reference import train_run

NORM_TOLERANCE = 0.02
"""Adam turns rounding into whole steps for a weight that has no effect, such as attention's key bias."""
LAST_PLACES = 2
"""A stored number may be off by about this many units in its last place, however little it has moved."""
JITTERS = [2] * 8 + [4] * 16 + [16] * 24
"""For each replay of a stretch in doubt, by how many units in the last place its start is moved."""
SPREADS = 2
"""Two roundings may differ by this many times the median effect of jitter."""


class Lockstep:
    """One run, made both by the reference loop and by a lane. `check` raises `Refused` if they disagree."""

    def __init__(
        self,
        factory: RunFactory,
        interpreter: Interpreter,
        lane: Lane,
        stages: frozenset[Stage],
        tolerance: float,
        tick: Callable[[], None],
    ) -> None:
        self._factory, self._interpreter, self._lane = factory, interpreter, lane
        self._stages, self._tolerance, self._tick = stages, tolerance, tick
        self._program = program = interpreter.program
        self._kept = interpreter.memory[0, : program.kept_bytes].view(torch.float64)
        self._changing = interpreter.memory[0, program.state]
        self._stretches = iter(program.outputs.stretches)
        self._last = Stretch(0, 0, 0, {}, {})
        self._state: dict[str, Tensor] = {}
        """The lane's tensors at the end of the last stretch."""
        self._starts: dict[str, Tensor] = {}
        self._refusal: Refused | None = None

    def check(self) -> None:
        self._interpreter.begin([self._lane], self._stages)
        new_meter = partial(_ComparingMeter, self)
        expected = train_run(self._factory, self._lane.inputs.spec, score_test=True, new_meter=new_meter)
        if self._refusal:  # The loop swallows the errors of a run that has diverged.
            raise self._refusal
        unfinished, doubts = next(self._stretches, None), []
        if unfinished and expected.status == "ok":
            raise self._refused("number of steps")
        for _ in islice(self._replays(len(self._program.calls)), 1 if unfinished else None):
            kept = self._kept.cpu().numpy().view(np.uint8)
            result = self._program.outputs.result(self._lane.inputs, kept, self._stages)
            doubts.append(difference(result, expected, self._tolerance, NORM_TOLERANCE))
            if not doubts[-1]:
                return
        raise self._refused(doubts[0])

    @torch.no_grad()
    def compare(self, meter: "_ComparingMeter") -> None:
        """Replay the stretch that the reference loop has just ended, compare, and take over its state."""
        self._tick()
        stretch = next(self._stretches, None)
        if stretch is None or stretch.steps - self._last.steps != len(meter.new_norms):
            raise self._refused("number of steps")
        places, figures = self._figures(stretch, meter)
        state, theirs = self._matched_state(stretch, meter.state())
        allowed = {name: self._allowed(theirs[name], self._starts.get(name)) for name in theirs}
        for name, values in figures.items():
            tolerance = NORM_TOLERANCE if name == "update_norm" else self._tolerance
            allowed[name], theirs[name] = tolerance * (_size(values) + 1e-5), values
        replays = (
            state | {name: self._kept[places[name]] for name in places} for _ in self._replays(stretch.end)
        )
        if figures["loss"].isfinite().all():
            if doubt := _unexplained(replays, theirs, allowed):
                raise self._refused(f"{doubt} by step {stretch.steps}")
        elif next(replays)["loss"].isfinite().all():
            raise self._refused(f"loss by step {stretch.steps}")
        for name, tensor in state.items():
            tensor.copy_(theirs[name])
        for name in places:
            self._kept[places[name]] = figures[name]
        self._last, self._state = stretch, state
        self._starts = {name: tensor.clone() for name, tensor in state.items()}

    def _figures(
        self, stretch: Stretch, meter: "_ComparingMeter"
    ) -> tuple[dict[str, list[int]], dict[str, Tensor]]:
        """Return where the stretch's losses, norms and logs lie in the lane, and the reference loop's."""
        outputs, run = self._program.outputs, meter.run
        places = {
            "loss": list(outputs.losses[self._last.losses : stretch.losses]),
            "update_norm": list(outputs.update_norms[self._last.steps : stretch.steps]),
        }
        values = {"loss": meter.new_losses, "update_norm": meter.new_norms}
        logged = {name: len(points) for name, points in run.logs.items()}
        if (len(meter.new_losses), logged) != (len(places["loss"]), stretch.logged):
            raise self._refused(f"number of losses or logs by step {stretch.steps}")
        for name, end in stretch.logged.items():
            start = self._last.logged.get(name, 0)
            pairs = zip(outputs.logs[name][start:end], run.logs[name][start:], strict=True)
            kept = [(place, value) for (_, place), (_, value) in pairs if isinstance(place, Kept)]
            places[f"log of {name}"] = [place.offset // 8 for place, _ in kept]
            values[f"log of {name}"] = [value for _, value in kept]
        return places, {name: self._kept.new_tensor([*map(float, values[name])]) for name in values}

    def _matched_state(
        self, stretch: Stretch, found: dict[StatePath, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the lane's tensors and the reference loop's, by name."""
        ours, theirs = dict[str, Tensor](), dict[str, Tensor]()
        for path, view in stretch.state.items():
            if path in found:
                value = torch.as_tensor(found[path], dtype=view.dtype, device=self._kept.device)
                if value.shape == view.shape:
                    name = ".".join(str(part) for part in path if not str(part).startswith("_"))
                    name += "'" * (name in ours) * len(ours)
                    ours[name], theirs[name] = self._interpreter.tensor(view, 0, 0), value
        return ours, theirs

    def _allowed(self, end: Tensor, start: Tensor | None) -> float:
        """Return the error that a tensor may have, which is a small part of how far it has moved."""
        if not end.is_floating_point():
            return 0
        size = _size(end)
        moved = size if start is None or start.shape != end.shape else min(size, _distance(start, end))
        unit = max(torch.finfo(end.dtype).eps, torch.finfo(torch.get_default_dtype()).eps)
        return self._tolerance * moved + LAST_PLACES * unit * size

    @cached_property
    def _jitter(self) -> Jitter:
        return Jitter(self._interpreter)

    def _replays(self, end: int) -> Iterator[None]:
        """Replay the calls up to `end`: first as they are, and then again and again with jitter."""
        lane = self._lane
        memory, streams = self._changing.clone(), lane.generators.snapshot()
        self._advance(self._interpreter, end)
        if lane.error:
            self._refusal = refusal_for(lane.error)
            raise self._refusal
        yield
        for units in JITTERS:
            self._changing.copy_(memory)
            lane.generators.go_back_to(streams)
            self._jitter.draw(list(self._state.values()), units)
            self._advance(self._jitter.interpreter, end)
            if not lane.error:
                yield
            lane.error = None

    def _advance(self, interpreter: Interpreter, end: int) -> None:
        with _generators_restored(self._factory.device), self._lane.generators.turn():
            interpreter.advance(self._last.end, end)
            interpreter.collect_errors()
        reraise_hardware_fault(self._lane.error)

    def _refused(self, what: str | None) -> Refused:
        line = hooks_line(self._factory.idea)
        self._refusal = Refused(f"{line} gave another {what} in lanes than in the reference loop")
        return self._refusal


class _ComparingMeter(StretchMeter):
    """The reference loop's meter, which has the lane catch up at the end of each stretch."""

    def __init__(self, lockstep: Lockstep, run: Run, *_: object) -> None:
        super().__init__(run)
        self._lockstep = lockstep
        self.new_losses: list[Tensor] = []
        self.new_norms: list[Tensor] = []
        self.end_stretch()

    def add_loss(self, loss: Tensor) -> None:
        super().add_loss(loss)
        self.new_losses.append(self._losses[-1])

    def end_step(self) -> None:
        self.new_norms.append(self._update_norms[-1].reshape(-1)[-1])

    def end_stretch(self) -> None:
        self._lockstep.compare(self)
        self.new_losses, self.new_norms = [], []


def _unexplained(
    replays: Iterator[dict[str, Tensor]], theirs: dict[str, Tensor], allowed: dict[str, float]
) -> str | None:
    """Return the name of a tensor that differs by more than rounding explains, or None.

    Rounding explains a difference if some jittered replay ends where the reference loop did, as when a ReLU's
    input is all but zero, or if most of them move the tensor about as far.
    """
    plain = next(replays)
    gaps = {name: _distance(plain[name], theirs[name]) for name in theirs}
    doubted = {name: plain[name].clone() for name in theirs if gaps[name] > allowed[name]}
    spreads = {name: [0.0] for name in doubted}
    while doubted and (jittered := next(replays, None)):
        for name in [*doubted]:
            gaps[name] = min(gaps[name], _distance(jittered[name], theirs[name]))
            spreads[name] = sorted([*spreads[name], _distance(jittered[name], doubted[name])])
            if gaps[name] <= allowed[name] + SPREADS * spreads[name][(len(spreads[name]) - 1) // 2]:
                del doubted[name]
    return "loss" if "loss" in doubted else next(iter(doubted), None)


def _distance(one: Tensor, other: Tensor) -> float:
    """Return the Euclidean distance. All values that are not finite count as one, infinitely far away."""
    if one.dtype in (torch.float32, torch.float64) and math.isfinite(found := torch.dist(one, other).item()):
        return found
    if not torch.equal(finite := one.isfinite(), other.isfinite()):
        return math.inf
    return torch.dist(one[finite].double(), other[finite].double()).item()


def _size(tensor: Tensor) -> float:
    found = torch.linalg.vector_norm(tensor).item()
    return found if math.isfinite(found) else tensor[tensor.isfinite()].double().norm().item()


@contextmanager
def _generators_restored(device: torch.device) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in global_generators(device)]
    yield
    for generator, state in states:
        generator.set_state(state)


def refusal_for(error: Exception) -> Refused:
    """Return the refusal for a replay of the test case that ended in an error."""
    if isinstance(error, GuardFailed):
        return Refused(f"{error} branches on a tensor's value, or makes a shape from it")
    refusal = Refused(f"a replay raised {summary(error)}")
    refusal.__cause__ = error
    return refusal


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
