"""What a run costs and how it moves: steps, examples, backward passes, update norms and curves."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raybench.ids import digest
from raybench.jobs import RunResult
from raybench.plugins.data import tensors_in
from raybench.plugins.run import Run
from raybench.training.context import RunContext
from raybench.training.factory import SeedData, optimizers_of
from raybench.training.scoring import SplitScores, evaluate

CURVE_POINTS = 200
"""A longer logged series is thinned to this many points for the lake."""


def model_facts(model: nn.Module) -> dict[str, Any]:
    shapes = [list(parameter.shape) for parameter in model.parameters()]
    return {
        "parameters": sum(map(math.prod, shapes)),
        "model": type(model).__name__,
        "model_shape": digest(sorted(shapes))[:12],
    }


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def thinned(points: list[tuple[int, Any]]) -> tuple[list[int], list[float]]:
    kept = points[:: math.ceil(len(points) / CURVE_POINTS)]
    return [step for step, _ in kept], [float(value) for _, value in kept]


class Meter:
    """Watches one run of the reference loop. It reads from the device once an epoch, and for a report."""

    def __init__(self, run: Run, context: RunContext | None = None) -> None:
        self.run = run
        self._context = context
        self.examples = 0
        self.backward_passes = 0
        self.curves: dict[str, list[tuple[int, Any]]] = {}
        self._losses: list[Tensor] = []
        self._update_norms: list[Tensor] = []
        self._bad_loss = False
        self._trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
        self._weights = self._flat_weights()
        optimizers = optimizers_of(run)
        self._optimizer_steps = [0] * len(optimizers)
        for position, optimizer in enumerate(optimizers):
            optimizer.register_step_post_hook(partial(self._count_optimizer_step, position))

    def _count_optimizer_step(self, position: int, *_: Any) -> None:
        self._optimizer_steps[position] += 1

    @torch.no_grad()
    def _flat_weights(self) -> Tensor:
        return torch.cat([parameter.reshape(-1) for parameter in self._trained] or [torch.zeros(0)])

    def count_backward(self, loss: Tensor) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            shown = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise TypeError(f"the `loss` hook must return a scalar tensor, but it returned {shown}")
        self.backward_passes += 1
        self._losses.append(loss.detach().reshape(()))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Count the step's batch, whatever else it reads of the training split, and how far it moves."""
        fetched = self.run.train.fetched
        yield
        self.examples += len(tensors_in(self.run.batch[1])[0]) + self.run.train.fetched - fetched
        before, self._weights = self._weights, self._flat_weights()
        self._update_norms.append(torch.dist(self._weights, before))

    def report_progress(self) -> None:
        """Send the step and the latest loss, about once a second."""
        if self._context and self._context.report_due:
            metrics = {"train_loss": self._losses[-1].item()} if self._losses else {}
            self._context.report(self.run.step, self.run.steps, metrics)

    def end_epoch(self) -> None:
        if self._losses:
            mean = torch.stack(self._losses).double().mean().item()
            self._bad_loss |= not math.isfinite(mean)
            self.add_point("train_loss", mean)
            self._losses.clear()

    def validate(self, seed_data: SeedData) -> None:
        self.add_point("val_metric", evaluate(self.run, seed_data, score_test=False).val)

    def steps(self) -> int:
        """An idea that steps an optimizer twice for each batch has taken twice the steps."""
        return max([self.run.step, *self._optimizer_steps])

    def weight_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._weights)

    def add_point(self, curve: str, value: float) -> None:
        self.curves.setdefault(curve, []).append((self.run.step, value))

    def diverged(self) -> bool:
        """Whether any loss so far was not finite."""
        return self._bad_loss or not all(loss.isfinite() for loss in self._losses)

    def result(self, run_id: str, scores: SplitScores, seconds: float) -> RunResult:
        ok = scores.finite
        if ok:
            self.add_point("val_metric", scores.val)
        update_norm = weight_norm = None
        if ok and self._update_norms:
            update_norm = finite(torch.stack(self._update_norms).double().mean().item())
            weight_norm = finite(self.weight_norm().item())
        return RunResult(
            run_id=run_id,
            status="ok" if ok else "diverged",
            val_metric=scores.val if ok else None,
            test_metric=scores.test if ok else None,
            test_blocks=scores.test_blocks if ok else None,
            steps=self.steps(),
            examples=self.examples,
            backward_passes=self.backward_passes,
            update_norm=update_norm,
            weight_norm=weight_norm,
            read_validation=self.run.read_validation,
            seconds=seconds,
            curves={name: thinned(points) for name, points in {**self.run.logs, **self.curves}.items()},
            **model_facts(self.run.model),
        )
