"""This module records one whole run of the reference loop, from its first random draw to its last score.

All of the user's Python runs, on one model's real tensors. Another run may replay the recording only if that
Python saw nothing in which the two differ, so every way of seeing such a thing is guarded or refused.
"""

import copy
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raybench.lanes.compat import paused
from raybench.lanes.ir import Kept, Stage
from raybench.lanes.output_layout import Counts, Scoring, Stretch
from raybench.lanes.refusal import Refused, hooks_line, users_line
from raybench.lanes.run_inputs import SPLITS, RunInputs, is_real
from raybench.lanes.run_state import StretchMeter
from raybench.lanes.size_limits import check_step
from raybench.lanes.trace.patches import patched
from raybench.lanes.trace.randomness import FOREIGN_DRAW, ForeignDraw
from raybench.lanes.trace.recorder import Recorder
from raybench.lanes.trace.recording import Recording
from raybench.lanes.trace.symbols import Symbol, is_symbol
from raybench.plugins.data import Split, map_tensors, tensors_in
from raybench.plugins.intervention import overrides
from raybench.plugins.run import Run, epoch_order
from raybench.plugins.space import Config
from raybench.plugins.track import Track
from raybench.training.examples import EvaluationBatch, example_scores
from raybench.training.factory import RunFactory, SeedData
from raybench.training.failures import summary
from raybench.training.milestones import Milestones
from raybench.training.reference import descend
from raybench.training.row_check import rows_interact
from raybench.training.scoring import (
    leaving_no_trace,
    model_facts,
    modules_called,
    predicting,
    undisturbed,
)
from raybench.training.state import SavedState
from raybench.training.track_state import TrackState
from raybench.training.work import Work, uncounted

Tick = Callable[[], None]


def trace(
    factory: RunFactory,
    inputs: RunInputs,
    stages: frozenset[Stage],
    has_rule: Container[str],
    tick: Tick,
    *,
    may_repeat: bool = False,
    slowly: bool = False,
) -> Recording:
    """Record one run, with the optional `stages`, or raise `Refused`.

    `has_rule` holds the names of the operations that the compiler wants whole. With `may_repeat`, a backward
    pass may be copied from an earlier step. With `slowly`, every line of the user's code is watched, to find
    the one that draws from NumPy's or Python's generator.
    """
    batch = factory.evaluation_batch(inputs.spec.config, inputs.spec.seed)
    factory.rewind(inputs.seed_data)
    recorder = Recorder(inputs, factory.device, has_rule, may_repeat=may_repeat)
    recorder.formulas.guard(recorder.formulas.add("input", ("structure",)), inputs.structure())
    try:
        with (
            patched(recorder),
            recorder,
            recorder.watch.line_by_line(recorder.refuse) if slowly else nullcontext(),
        ):
            meter = _record(_TracedFactory(factory, recorder, batch), stages, tick)
        if recorder.refusal:
            raise recorder.refusal
    except ForeignDraw:
        if slowly:
            raise Refused(f"the track or the idea {FOREIGN_DRAW}") from None
        slowly = True
    except Exception as error:
        found = (
            error if isinstance(error, Refused) else Refused(f"{users_line(error)} raised {summary(error)}")
        )
        if not recorder.needs_values:
            raise recorder.refusal or found from error
    else:
        if not recorder.needs_values:
            recorder.formulas.finish()
            recorder.recording.stages, recorder.recording.optional = stages, stages - meter.needed
            return recorder.recording
    finally:
        recorder.closed = True
        factory.rewind(inputs.seed_data)
    may_repeat &= not recorder.needs_values
    return trace(factory, inputs, stages, has_rule, tick, may_repeat=may_repeat, slowly=slowly)


def _record(factory: "_TracedFactory", stages: frozenset[Stage], tick: Tick) -> "_TracedMeter":
    recorder, seed = factory.recorder, factory.recorder.inputs.spec.seed
    config: Any = {
        knob: Symbol.of_input(recorder, ("knob", knob)) if is_real(value) else value
        for knob, value in recorder.inputs.spec.config.items()
    }
    run, seed_data = factory.start(config, seed), factory.seed_data(seed)
    meter = _TracedMeter(run, recorder, tick)
    if overrides(factory.idea, "predictor"):
        # It may give a lane its own copy of a constant, which the later steps then use.
        meter.needed.add(Stage.CURVE)
    meter.end_stretch()
    descend(run, seed_data, meter, Milestones(run, Stage.CURVE in stages), lambda _: nullcontext())
    meter.read_losses()
    meter.outputs.weight_norm = meter.keep(meter.weight_norm())
    with meter.evaluating() as model:
        with modules_called() as called:
            meter.outputs.val = meter.score(seed_data.track, model, seed_data.val)
        facts = model_facts(run.model, model, called)
        if Stage.WEIGHTS in stages:
            state = model.state_dict()
            meter.outputs.weights = map_tensors(lambda tensor: recorder.keep(tensor, tensor.dtype), state)
        if Stage.TEST in stages:
            with meter.optional(Stage.TEST), uncounted():
                meter.outputs.test = meter.score(seed_data.track, model, seed_data.test)
                most = run._evaluation_batch.size
                found = rows_interact(seed_data.track, model, seed_data.val, most, meter.same_draws)
                meter.outputs.rows_interact = None if found is None else recorder.keep(found, torch.bool)
    meter.outputs.end = meter.counts(facts)
    recorder.cut()
    return meter


class _TracedFactory(RunFactory):
    """A run factory whose data and random streams go through the recorder."""

    def __init__(self, factory: RunFactory, recorder: Recorder, batch: EvaluationBatch) -> None:
        super().__init__(factory.track, factory.idea, str(factory.device), factory.dtype)
        self.recorder, self._batch = recorder, batch

    def evaluation_batch(self, config: Config, seed: int) -> EvaluationBatch:
        return self._batch

    def _draw_data(self, seed: int) -> SeedData:
        train, val, test = map(self._split, SPLITS)
        return SeedData(_traced_track(self.recorder), train, val, test, SavedState(()))

    def _guard(self, run: Run) -> None:
        with paused():
            run._track_state = TrackState([run.track, self.recorder.inputs.seed_data.track], run.model)
        run._work = Work(run, self._unobserved)

    def _unobserved(self) -> AbstractContextManager[None]:
        self.recorder.reading_values()
        return paused()

    def _split(self, name: str) -> Split:
        split, positions = copy.copy(getattr(self.recorder.inputs.seed_data, name)), count()
        split.tensors = map_tensors(
            lambda _: self.recorder.input(("data", name, next(positions))), split.tensors
        )
        return split

    def _new_run(self, seed_data: SeedData, config: Config, seed: int, steps: int | None) -> Run:
        run = _TracedRun(seed_data.track, config, seed, seed_data.train, seed_data.val, steps)
        run.recorder = self.recorder
        self.recorder.watch.adopt(run.generator)
        return run

    def _enter_stream(self, seed: int, stream: str) -> None:
        self.recorder.watch.check_foreign()
        super()._enter_stream(seed, stream)
        self.recorder.watch.accept_all()
        self.recorder.note("enter_stream", stream=stream)


def _traced_track(recorder: Recorder) -> Track:
    """Copy the seed's track, so that each attribute that `data` left on it becomes an input when read."""
    real = recorder.inputs.seed_data.track

    def read(track: Track, name: str) -> Any:
        own = object.__getattribute__(track, "__dict__")
        if name in vars(real) and name not in own:
            kind = ("attribute_kind", name)
            with paused():
                recorder.formulas.guard(recorder.formulas.add("input", kind), recorder.inputs[kind])
            value = vars(real)[name]
            if isinstance(value, Tensor):
                value = recorder.input(("attribute", name))
            own[name] = Symbol.of_input(recorder, ("attribute", name)) if is_real(value) else value
        return object.__getattribute__(track, name)

    kind = type(type(real).__name__, (type(real),), {"name": real.name, "__getattribute__": read})
    return object.__new__(kind)


class _TracedRun(Run):
    """A run that hides its seed, leaves its batch order to each lane, and keeps what it logs."""

    recorder: Recorder

    @property
    def seed(self) -> int:
        self.recorder.refuse("reads run.seed: draw from run.generator instead")

    @seed.setter
    def seed(self, _: int) -> None:
        pass

    @property
    def folder(self) -> Path:
        self.recorder.refuse("uses run.folder, and lanes would not repeat what it reads or writes there")

    def order(self) -> Tensor:
        with paused():
            order = epoch_order(self.recorder.inputs.spec.seed, self.epoch, len(self.train)).to(self.device)
        return self.recorder.order(self.epoch, order)

    def log(self, name: str, value: Any) -> None:
        super().log(name, value)
        value = value.as_tensor(torch.float64) if is_symbol(value) else value
        if isinstance(value, Tensor):
            value = self.recorder.keep(value.detach().reshape(()), torch.float64)
        else:
            value = float(value)
        self.recorder.recording.outputs.logs.setdefault(name, []).append((self.step, value))


class _TracedMeter(StretchMeter):
    """A meter that keeps each figure for later instead of reading it, and so never stops a diverged run."""

    def __init__(self, run: Run, recorder: Recorder, tick: Tick) -> None:
        super().__init__(run)
        self.recorder = recorder
        self.outputs = recorder.recording.outputs
        self.needed: set[Stage] = set()
        """The stages that cannot be left out of a replay."""
        self._tick = tick

    def keep(self, number: Tensor) -> int:
        return self.recorder.keep(number, torch.float64).offset // 8

    def add_loss(self, loss: Tensor) -> None:
        super().add_loss(loss)
        self.outputs.losses.append(self.keep(self._losses.pop()))

    def end_step(self) -> None:
        self.outputs.update_norms.append(self.keep(self._update_norms.pop()))
        if self.run.step == 0:
            check_step(self.recorder.operations, self.run.steps, self.run.device)
        self.recorder.cut()

    def end_stretch(self) -> None:
        if self.recorder.operations:
            self.recorder.cut()
        self._tick()
        self.recorder.note_state(self.state())
        calls = len(self.recorder.recording.segments)
        steps, losses = len(self.outputs.update_norms), len(self.outputs.losses)
        self.outputs.stretches.append(Stretch(calls, steps, losses, self._logged(), {}))

    def _logged(self) -> dict[str, int]:
        return {name: len(points) for name, points in self.outputs.logs.items()}

    def pause(self) -> None:
        self.recorder.watch.check_foreign()
        self.outputs.pauses.append(self.counts())
        self._tick()

    def counts(self, facts: dict[str, Any] | None = None) -> Counts:
        run = self.run
        fields = {
            **run._work.counts(),
            "flops": run._work.flops,
            **(facts or model_facts(run.model, run.model)),
        }
        return Counts(run.step, len(self.outputs.losses), self._logged(), fields)

    def validate(self, seed_data: SeedData) -> None:
        logs = {name: list(points) for name, points in self.outputs.logs.items()}
        with self.optional(Stage.CURVE):
            with leaving_no_trace(self.run), self.evaluating() as model:
                self.outputs.curve[len(self.outputs.pauses) - 1] = self.score(
                    seed_data.track, model, seed_data.val
                )
            self.outputs.logs = logs

    @contextmanager
    def optional(self, stage: Stage) -> Iterator[None]:
        self.recorder.cut()
        before, self.recorder.stage = self.counts(), stage
        yield
        self.recorder.cut()
        self.recorder.stage = Stage.ALWAYS
        if self.counts() != before:
            self.needed.add(stage)

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        with self._streams_saved(), predicting(self.run) as model, ExitStack() as stack:
            state = self.run._track_state
            with paused():
                if state.saved.has_changed_tensor():
                    self.recorder.refuse(
                        "changes a tensor of the track in place", hooks_line(type(self.run.idea))
                    )
                stack.enter_context(state.as_it_was())
            yield model
            self.recorder.watch.check_foreign()

    @contextmanager
    def same_draws(self) -> Iterator[None]:
        with self._streams_saved(), undisturbed(self.run):
            yield

    @contextmanager
    def _streams_saved(self) -> Iterator[None]:
        with paused():
            reseeded = self.recorder.watch.torch_was_reseeded()
        if reseeded:
            self.recorder.refuse("sets the state of torch's generator")
        self.recorder.note("save_streams")
        yield
        self.recorder.note("restore_streams")
        self.recorder.watch.accept_draws()

    def score(self, track: Track, model: nn.Module, split: Split) -> Scoring:
        nans: list[Kept] = []

        def keep_nans(output: Any) -> bool:
            nans.extend(self.recorder.keep(tensor.isnan().any(), torch.bool) for tensor in tensors_in(output))
            return False

        scores = example_scores(track, model, split, self.run._evaluation_batch, keep_nans)
        assert scores is not None
        kept = map_tensors(lambda values: self.recorder.keep(values, values.dtype), scores[:2])
        return Scoring(kept[0], kept[1], nans)
