"""Measuring an idea's predictions on a replay of either arm."""

import copy
import inspect
import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from raybench.plugins.data import map_tensors, tensors_in
from raybench.plugins.predictions import Prediction
from raybench.plugins.run import Knobs, Run, stream_seed
from raybench.plugins.space import Config
from raybench.training.jobs import Measurement, RunSpec
from raybench.training.reference import train
from raybench.training.scoring import predicting, undisturbed
from raybench.training.setup import Bench, optimizers_of, seed_globals


def measure(
    bench: Bench, spec: RunSpec, predictions: Sequence[Prediction], probe_config: Config
) -> list[Measurement]:
    """Train the run again with the probes attached. `probe_config` adds knobs that only probes can read."""
    run = bench.start(spec.config, spec.seed)
    probes = [_Probe(prediction, run, probe_config) for prediction in predictions]
    step_probes = [probe for probe in probes if probe.prediction.each_step]

    @contextmanager
    def around_step(_: Run) -> Iterator[None]:
        for probe in step_probes:
            probe.begin()
        yield
        for probe in step_probes:
            probe.finish()

    if train(run, bench.task(spec.seed), around_step=around_step).diverged():
        return [
            Measurement(spec.run_id, p.name, "not_finite", message="the run diverged") for p in predictions
        ]
    with predicting(run) as model:
        for probe in probes:
            if not probe.prediction.each_step:
                probe.view.model = _own_copy(model)
                probe.begin()
                probe.finish()
    return [probe.measurement(spec.run_id) for probe in probes]


def _own_copy(model: torch.nn.Module) -> torch.nn.Module:
    try:
        return copy.deepcopy(model)
    except RuntimeError:  # a module that holds a tensor with a graph; `_restored` still protects it
        return model


class _Probe:
    """One prediction's probe on one run, with its own view of the run and its own random streams."""

    def __init__(self, prediction: Prediction, run: Run, probe_config: Config) -> None:
        self.prediction = prediction
        self.run = run
        self.view = copy.copy(run)
        self.view.hp = Knobs({**probe_config, **vars(run.hp)})
        self.view.generator = torch.Generator(run.device).manual_seed(stream_seed(run.seed, "probe"))
        self._values: list[Any] = []
        self._error = ""
        self._waiting: Any = None

    def begin(self) -> None:
        if inspect.isgeneratorfunction(self.prediction.probe):
            self._waiting = self.prediction.probe(self.view)
            self._advance()

    def finish(self) -> None:
        if self._waiting is not None or not inspect.isgeneratorfunction(self.prediction.probe):
            self._advance()

    def _advance(self) -> None:
        if self._error:
            return
        run, view = self.run, self.view
        view.step, view.epoch = run.step, run.epoch
        view.logs = {name: list(points) for name, points in run.logs.items()}
        if hasattr(run, "batch"):
            view.batch = map_tensors(torch.Tensor.detach, copy.copy(run.batch))
        with undisturbed(run), _restored(run):
            seed_globals(stream_seed(run.seed, f"probe/{run.step}"), run.device)
            try:
                self._keep(self.prediction.probe(view) if self._waiting is None else next(self._waiting))
            except StopIteration as done:
                self._waiting = None
                self._keep(done.value)
            except Exception:
                self._error = traceback.format_exc()

    def _keep(self, value: Any) -> None:
        if value is not None:
            plain = map_tensors(lambda tensor: tensor.detach().cpu().double().numpy().copy(), value)
            self._values.append(np.asarray(plain, dtype=np.float64))

    def measurement(self, run_id: str) -> Measurement:
        name = self.prediction.name
        if not self._error and not self._values:
            return Measurement(run_id, name, "not_applicable")
        try:
            value = math.nan if self._error else self._one_number()
        except Exception:
            self._error = traceback.format_exc()
        if self._error:
            return Measurement(run_id, name, "error", message=self._error)
        return (
            Measurement(run_id, name, "ok", value)
            if math.isfinite(value)
            else Measurement(run_id, name, "not_finite")
        )

    def _one_number(self) -> float:
        values = np.stack(self._values) if self.prediction.each_step else self._values[0]
        # Checked before `reduce`, where a comparison would turn NaN into a harmless-looking False.
        if not np.isfinite(values).all():
            return math.nan
        if self.prediction.reduce is not None:
            values = np.asarray(self.prediction.reduce(values), dtype=np.float64)
        return self.prediction.one_number(values) if values.size and np.isfinite(values).all() else math.nan


@contextmanager
def _restored(run: Run) -> Iterator[None]:
    """Undo whatever a probe does to the weights, the gradients, the batch and the optimizer."""
    parameters = list(run.model.parameters())
    gradients = [(parameter, parameter.grad, parameter.requires_grad) for parameter in parameters]
    buffers = [(module, dict(module.named_buffers(recurse=False))) for module in run.model.modules()]
    optimizers = optimizers_of(run)
    states = [{key: dict(state) for key, state in optimizer.state.items()} for optimizer in optimizers]
    groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]
    held = [parameters, gradients, buffers, states, getattr(run, "batch", ())]
    saved = [(tensor, tensor.data, tensor.data.clone()) for tensor in dict.fromkeys(tensors_in(held))]
    try:
        yield
    finally:
        for tensor, data, values in saved:
            tensor.data = data.copy_(values)
        for parameter, gradient, requires_grad in gradients:
            parameter.requires_grad_(requires_grad).grad = gradient
        for module, named in buffers:
            for name, buffer in named.items():
                setattr(module, name, buffer)
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(state)
        for group, settings in groups:
            group.update(settings)
