"""Recording one whole run of the reference loop, from the model's first random draw to its last score.

All of the user's Python runs, on one model's real tensors. Another run may replay the recording only if
that Python saw nothing in which the two differ, so every way of seeing such a thing is guarded or refused.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from raybench.lanes.compiler import Program, compile_program
from raybench.lanes.given import SPLITS, Given, is_real
from raybench.lanes.ledger import Ledger, Scoring, Tally
from raybench.lanes.patches import patched
from raybench.lanes.randomness import FOREIGN_DRAW, ForeignDraw
from raybench.lanes.recorder import Recorder, paused
from raybench.lanes.recording import Kept, Stage
from raybench.lanes.refusal import Refused, users_line
from raybench.lanes.symbols import Symbol, is_symbol
from raybench.lanes.worth import check_step
from raybench.plugins.data import Split, map_tensors, tensors_in
from raybench.plugins.intervention import overrides
from raybench.plugins.run import Run
from raybench.plugins.space import Config
from raybench.plugins.track import Track
from raybench.training.factory import RunFactory, SeedData
from raybench.training.failures import summary
from raybench.training.meter import Meter, model_facts
from raybench.training.reference import descend
from raybench.training.scoring import example_scores, predicting, validation_epochs

Tick = Callable[[], None]


def trace(
    factory: RunFactory, given: Given, stages: frozenset[Stage], tick: Tick, *, slowly: bool = False
) -> Program:
    """Record a run with the optional `stages`, and compile it."""
    recorder = Recorder(given, factory.device)
    recorder.formulas.guard(recorder.formulas.add("given", ("structure",)), given.structure())
    try:
        with (
            patched(recorder),
            recorder,
            recorder.watch.line_by_line(recorder.refuse) if slowly else nullcontext(),
        ):
            meter = _record(_TracedBench(factory, recorder), stages, tick)
        if recorder.refusal:
            raise recorder.refusal
    except ForeignDraw:
        if slowly:
            raise Refused(f"the track or the idea {FOREIGN_DRAW}") from None
    except Exception as error:
        found = (
            error if isinstance(error, Refused) else Refused(f"{users_line(error)} raised {summary(error)}")
        )
        raise recorder.refusal or found from error
    else:
        recorder.closed = True
        optional = stages - meter.needed
        return compile_program(recorder.recording, recorder.formulas, meter.ledger, stages, optional)
    finally:
        recorder.closed = True
    return trace(factory, given, stages, tick, slowly=True)


def _record(factory: "_TracedBench", stages: frozenset[Stage], tick: Tick) -> "_TracedMeter":
    recorder, seed = factory.recorder, factory.recorder.given.spec.seed
    config: Any = {
        knob: Symbol.given(recorder, ("knob", knob)) if is_real(value) else value
        for knob, value in recorder.given.spec.config.items()
    }
    run, seed_data = factory.start(config, seed), factory.seed_data(seed)
    meter = _TracedMeter(run, recorder, factory.ledger, tick)
    if overrides(factory.idea, "predictor"):
        # It may keep state in Python, which leaving out an evaluation would not undo.
        meter.needed.add(Stage.CURVE)
    recorder.cut()
    descend(
        run,
        seed_data,
        meter,
        validation_epochs(run.hp.epochs) if Stage.CURVE in stages else set(),
        lambda _: nullcontext(),
    )
    meter.ledger.weight_norm = meter.keep(meter.weight_norm())
    with meter.evaluating() as model:
        meter.ledger.val = meter.score(seed_data.track, model, seed_data.val)
        if Stage.TEST in stages:
            with meter.optional(Stage.TEST):
                meter.ledger.test = meter.score(seed_data.track, model, seed_data.test)
    meter.ledger.end = meter.tally()
    if Stage.WEIGHTS in stages:
        with meter.evaluating() as model:
            state = dict(model.state_dict())
            meter.ledger.weights = map_tensors(lambda tensor: recorder.keep(tensor, tensor.dtype), state)
    recorder.cut()
    return meter


class _TracedBench(RunFactory):
    def __init__(self, factory: RunFactory, recorder: Recorder) -> None:
        super().__init__(factory.track, factory.idea, str(factory.device), factory.dtype)
        self.recorder = recorder
        self.ledger = Ledger()

    def _draw_data(self, seed: int) -> SeedData:
        return SeedData(_traced_track(self.recorder), *map(self._split, SPLITS))

    def _split(self, name: str) -> Split:
        split, positions = copy.copy(getattr(self.recorder.given.seed_data, name)), count()
        split.tensors = map_tensors(
            lambda _: self.recorder.input(("data", name, next(positions))), split.tensors
        )
        return split

    def _new_run(self, seed_data: SeedData, config: Config, seed: int) -> Run:
        run = _TracedRun(seed_data.track, config, seed, seed_data.train, seed_data.val)
        run.recorder, run.ledger = self.recorder, self.ledger
        self.recorder.watch.adopt(run.generator)
        return run

    def _enter_stream(self, seed: int, stream: str) -> None:
        self.recorder.watch.check_foreign()
        super()._enter_stream(seed, stream)
        self.recorder.watch.accept_all()
        self.recorder.note("enter_stream", stream=stream)


def _traced_track(recorder: Recorder) -> Track:
    """The seed's track, with what `data` left on it turned into inputs as it is first read."""
    real = recorder.given.seed_data.track

    def read(track: Track, name: str) -> Any:
        own = object.__getattribute__(track, "__dict__")
        if name in vars(real) and name not in own:
            kind = ("attribute_kind", name)
            with paused():
                recorder.formulas.guard(recorder.formulas.add("given", kind), recorder.given[kind])
            value = vars(real)[name]
            if isinstance(value, Tensor):
                value = recorder.input(("attribute", name))
            own[name] = Symbol.given(recorder, ("attribute", name)) if is_real(value) else value
        return object.__getattribute__(track, name)

    kind = type(type(real).__name__, (type(real),), {"name": real.name, "__getattribute__": read})
    return object.__new__(kind)


class _TracedRun(Run):
    recorder: Recorder
    ledger: Ledger

    @property
    def seed(self) -> int:
        self.recorder.refuse("reads run.seed: draw from run.generator instead")

    @seed.setter
    def seed(self, _: int) -> None:
        pass

    def order(self) -> Tensor:
        return self.recorder.input(("order", self.epoch))

    def log(self, name: str, value: Any) -> None:
        super().log(name, value)
        value = value.as_tensor(torch.float64) if is_symbol(value) else value
        if isinstance(value, Tensor):
            value = self.recorder.keep(value.detach().reshape(()), torch.float64)
        else:
            value = float(value)
        self.ledger.logs.setdefault(name, []).append((self.step, value))


class _TracedMeter(Meter):
    """Keeps the figures that the reference loop reads as it goes. It never stops for a diverged run."""

    def __init__(self, run: Run, recorder: Recorder, ledger: Ledger, tick: Tick) -> None:
        super().__init__(run)
        self.recorder = recorder
        self.ledger = ledger
        self.needed: set[Stage] = set()
        """The stages that cannot be left out of a replay."""
        self._tick = tick

    def keep(self, number: Tensor) -> int:
        return self.recorder.keep(number, torch.float64).offset // 8

    def count_backward(self, loss: Tensor) -> None:
        super().count_backward(loss)
        self.ledger.losses.append(self.keep(self._losses.pop()))

    @contextmanager
    def step(self) -> Iterator[None]:
        with super().step():
            yield
        self.ledger.update_norms.append(self.keep(self._update_norms.pop()))
        self.recorder.cut()
        if self.run.step == 0:
            check_step(list(self.recorder.recording.forms)[-1], self.run.steps, self.run.device)

    def end_epoch(self) -> None:
        self.recorder.watch.check_foreign()
        self.ledger.epochs.append(self.tally())
        self._tick()

    def tally(self) -> Tally:
        run, logged = self.run, {name: len(points) for name, points in self.ledger.logs.items()}
        counts = (run.step, self.steps(), self.examples, self.backward_passes)
        return Tally(*counts, logged, run.read_validation, model_facts(run.model))

    def validate(self, seed_data: SeedData) -> None:
        with self.optional(Stage.CURVE), self.evaluating() as model:
            self.ledger.curve[self.run.epoch] = self.score(seed_data.track, model, seed_data.val)

    @contextmanager
    def optional(self, stage: Stage) -> Iterator[None]:
        self.recorder.cut()
        before = self.tally()
        yield
        self.recorder.cut(stage)
        if self.tally() != before:
            self.needed.add(stage)

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        with paused():
            reseeded = self.recorder.watch.torch_was_reseeded()
        if reseeded:
            self.recorder.refuse("sets the state of torch's generator")
        self.recorder.note("save_streams")
        with predicting(self.run) as model:
            yield model
            self.recorder.watch.check_foreign()
        self.recorder.note("restore_streams")
        self.recorder.watch.accept_draws()

    def score(self, track: Track, model: nn.Module, split: Split) -> Scoring:
        nans: list[Kept] = []

        def keep_nans(output: Any) -> bool:
            nans.extend(self.recorder.keep(tensor.isnan().any(), torch.bool) for tensor in tensors_in(output))
            return False

        scores = example_scores(track, model, split, keep_nans)
        assert scores is not None
        return Scoring(self.recorder.keep(scores, scores.dtype), nans)
