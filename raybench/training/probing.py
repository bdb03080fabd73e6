"""Measuring an idea's predictions on a replay of either arm."""

import copy
import inspect
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from raybench.jobs import Measurement, RunResult, RunSpec
from raybench.plugins.data import map_tensors, tensors_in
from raybench.plugins.predictions import Prediction
from raybench.plugins.run import Knobs, Run
from raybench.plugins.space import Config
from raybench.plugins.streams import seed_globals, stream_seed
from raybench.training.factory import RunFactory, optimizers_of
from raybench.training.failures import own_traceback, reraise_machine_fault
from raybench.training.reference import train
from raybench.training.scoring import leaving_no_trace, predicting, undisturbed, validation_score

MEASURED = frozenset({"model", "optimizer", "batch", "train", "val", "folder"})
"""A probe that uses one of these attributes of `run` measures something for itself."""
REPORTED = frozenset({"logs", "idea"})
"""These hold only what the idea says of itself."""
LENGTH = frozenset({"step", "epoch", "stopped"})
"""After training, these measure how long it went on."""


def measure(
    factory: RunFactory, spec: RunSpec, predictions: Sequence[Prediction], probe_config: Config
) -> list[Measurement]:
    """Train the run again with the probes attached. `probe_config` adds knobs that only probes can read."""
    run = factory.start(spec.config, spec.seed)
    probes = [_Probe(prediction, run, probe_config) for prediction in predictions]
    step_probes = [probe for probe in probes if probe.prediction.each_step]

    @contextmanager
    def around_step(_: Run) -> Iterator[None]:
        for probe in step_probes:
            probe.before(run.model)
        yield
        for probe in step_probes:
            probe.after(run.model)

    diverged = train(run, factory.seed_data(spec.seed), around_step=around_step).diverged()
    # The last step can ruin the weights without a loss to show for it.
    if diverged or any(weight.isnan().any() for weight in run.model.parameters()):
        return _after_training(run, spec.run_id, probes, None)
    return _after_training(run, spec.run_id, probes, validation_score(run, factory.seed_data(spec.seed)))


def measure_trained(
    run: Run, result: RunResult, predictions: Sequence[Prediction], probe_config: Config
) -> list[Measurement]:
    """Probe a run that has just been trained, and leave it as it was. No probe may be one of each step."""
    probes = [_Probe(prediction, run, probe_config) for prediction in predictions]
    with leaving_no_trace(run):
        return _after_training(run, result.run_id, probes, result.val_metric)


def _after_training(
    run: Run, run_id: str, probes: Sequence["_Probe"], val_metric: float | None
) -> list[Measurement]:
    """Call the probes of the trained model, and return what all found. A run with no metric diverged."""
    if val_metric is None:
        names = [probe.prediction.name for probe in probes]
        return [Measurement(run_id, name, "not_finite", message="the run diverged") for name in names]
    with predicting(run) as model:
        for probe in probes:
            if not probe.prediction.each_step:
                probe.before(model)
                probe.after(model)
    return [probe.measurement(run_id, val_metric) for probe in probes]


def _watched_copy(run: Run, used: set[str]) -> Run:
    """Return a copy of a run that adds the name of each attribute that is read to `used`."""

    def read(view: Run, name: str) -> Any:
        used.add(name)
        return object.__getattribute__(view, name)

    view = copy.copy(run)
    view.__class__ = type("Run", (type(run),), {"__getattribute__": read})
    return view


class _Probe:
    """One prediction's probe on one run, with its own view of the run and its own random streams."""

    def __init__(self, prediction: Prediction, run: Run, probe_config: Config) -> None:
        self.prediction = prediction
        self._run = run
        self._used: set[str] = set()
        self._view = _watched_copy(run, self._used)
        self._view.hp = Knobs({**probe_config, **vars(run.hp)})
        self._view.generator = torch.Generator(run.device).manual_seed(stream_seed(run.seed, "probe"))
        self._values: list[np.ndarray] = []
        self._error = ""
        self._spans_step = inspect.isgeneratorfunction(prediction.probe)
        self._waiting: Any = None
        self._grad_enabled = True

    def before(self, model: nn.Module) -> None:
        if self._spans_step and not self._error:
            self._waiting = self.prediction.probe(self._view)
            self._call(model, last=False)

    def after(self, model: nn.Module) -> None:
        if not self._error and (self._waiting is not None or not self._spans_step):
            self._call(model, last=True)

    def _call(self, model: nn.Module, last: bool) -> None:
        run, view = self._run, self._view
        view.model, view.step, view.epoch = model, run.step, run.epoch
        view.logs = {name: list(points) for name, points in run.logs.items()}
        for name in vars(run).keys() & {"batch", "optimizer"}:
            setattr(view, name, map_tensors(torch.Tensor.detach, getattr(run, name)))
        # A generator may wait inside `no_grad`, which must hold for it and not for the step.
        with undisturbed(run), _restored(run, model), torch.set_grad_enabled(self._grad_enabled):
            seed_globals(stream_seed(run.seed, f"probe/{run.step}"), run.device)
            try:
                self._keep(self._resume(last) if self._spans_step else self.prediction.probe(view))
            except Exception as error:
                reraise_machine_fault(error)
                self._error = own_traceback(error)
            self._grad_enabled = last or self._waiting is None or torch.is_grad_enabled()

    def _resume(self, last: bool) -> Any:
        try:
            yielded = next(self._waiting)
        except StopIteration as done:
            self._waiting = None
            return done.value
        if last or yielded is not None:
            self._waiting.close()
            raise TypeError("a probe may `yield` once, with no value, and must `return` what it measured")
        return None

    def _keep(self, value: Any) -> None:
        if inspect.isgenerator(value):
            raise TypeError("the probe returned a generator: pass the generator function itself, or a list")
        if value is not None:
            plain = map_tensors(lambda tensor: tensor.detach().cpu().double().numpy().copy(), value)
            self._values.append(np.array(plain, dtype=np.float64))

    def measurement(self, run_id: str, val_metric: float) -> Measurement:
        name = self.prediction.name
        if self._error:
            return Measurement(run_id, name, "error", message=self._error)
        if not self._values:
            return Measurement(run_id, name, "not_applicable")
        try:
            with np.errstate(all="ignore"):
                values = self._reduced()
                value = math.nan if values is None else self.prediction.one_number(values)
        except Exception as error:
            return Measurement(run_id, name, "error", message=own_traceback(error))
        if values is None or not math.isfinite(value):
            return Measurement(run_id, name, "not_finite")
        return Measurement(run_id, name, "ok", value, flaw=self._flaw(values), val_metric=val_metric)

    def _flaw(self, values: np.ndarray) -> Literal["cannot_fail", "own_log"] | None:
        if self.prediction.is_empty(values):
            return "cannot_fail"
        if self._used & MEASURED:
            return None
        if self._used & REPORTED:
            return "own_log"
        return None if self._used & LENGTH and not self.prediction.each_step else "cannot_fail"

    def _reduced(self) -> np.ndarray | None:
        """Return the run's values after the prediction's `reduce`, or None unless all are finite."""
        values = np.stack(self._values) if self.prediction.each_step else self._values[0]
        # Checked before `reduce`, where a comparison would turn NaN into a harmless-looking False.
        if not np.isfinite(values).all():
            return None
        if self.prediction.reduce is not None:
            values = np.asarray(self.prediction.reduce(values), dtype=np.float64)
        return values if values.size and np.isfinite(values).all() else None


@contextmanager
def _restored(run: Run, model: nn.Module) -> Iterator[None]:
    """Undo whatever a probe does to the model, its gradients, the batch, the optimizer and the idea."""
    modules = list(dict.fromkeys([*run.model.modules(), *model.modules()]))
    parameters = [weight for module in modules for weight in module.parameters(recurse=False)]
    gradients = [(weight, weight.grad, weight.requires_grad) for weight in parameters]
    containers: list[Any] = [vars(module) for module in modules]
    containers += [held for m in modules for held in (m._parameters, m._buffers, m._modules)]
    for optimizer in optimizers_of(run):
        containers += [optimizer.state, *optimizer.state.values(), *optimizer.param_groups]
    containers.append(vars(run.idea))
    # Tensors inside the idea's own lists are left out: a history would make each step dearer than the last.
    tensors = [item for held in containers for item in held.values() if isinstance(item, torch.Tensor)]
    tensors += tensors_in([gradients, getattr(run, "batch", ())])
    containers += [item for item in vars(run.idea).values() if isinstance(item, list | dict | set | deque)]

    contents = [(held, copy.copy(held)) for held in containers]
    values = [(tensor, tensor.data, tensor.data.clone()) for tensor in dict.fromkeys(tensors)]
    try:
        yield
    finally:
        for tensor, data, kept in values:
            # An expanded tensor cannot be written to, even with its own values.
            tensor.data = data if not data.is_sparse and torch.equal(data, kept) else data.copy_(kept)
        for weight, gradient, requires_grad in gradients:
            weight.requires_grad_(requires_grad).grad = gradient
        for held, kept in contents:
            held.clear()
            (held.update if isinstance(held, dict | set) else held.extend)(kept)
