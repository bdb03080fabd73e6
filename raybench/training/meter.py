"""How a run moves: its losses, update norms and curves, and the result that they make with its work."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from raybench.jobs import RunResult
from raybench.plugins.run import Run
from raybench.training.agreement import check_agreement
from raybench.training.context import RunContext
from raybench.training.factory import SeedData
from raybench.training.results import thinned
from raybench.training.scoring import Evaluation, SplitScores, model_facts, validation_score
from raybench.training.weight_sample import WeightSample

MOST_LOOSE_NORMS = 1000
"""More are joined into one tensor, since each tensor takes memory, and time in a checkpoint."""


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class Meter:
    """Watches one run of the reference loop. It reads from the device at a pause, and for a report."""

    def __init__(self, run: Run, context: RunContext | None = None) -> None:
        self.run = run
        self._context = context
        self.curves: dict[str, list[tuple[int, Any]]] = {}
        self._losses: list[Tensor] = []
        self._update_norms: list[Tensor] = []
        self._bad_loss = False
        self._sample = WeightSample([weight for weight in run.model.parameters() if weight.requires_grad])
        self._weights = self._sample.values()

    def add_loss(self, loss: Tensor) -> None:
        self._losses.append(loss.detach().reshape(()))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Count the step's work, and measure how far it moves the weights."""
        with self.run._work.step():
            yield
        before, self._weights = self._weights, self._sample.values()
        self._update_norms.append(torch.dist(self._weights, before))
        if len(self._update_norms) > MOST_LOOSE_NORMS:
            self._update_norms = [torch.hstack(self._update_norms)]

    def report_progress(self) -> None:
        """Send the step and the latest loss about once a second, after any new validation scores."""
        if self._context and self._context.report_due:
            self._context.report_validation(self.curves.get("val_metric", ()), self.run.steps)
            metrics = {"train_loss": self._losses[-1].item()} if self._losses else {}
            self._context.report(self.run.step, self.run.steps, metrics)

    def read_losses(self) -> None:
        """Add the mean of the losses since the last pause to the training curve."""
        check_agreement(self.run, self._weights)
        if self._losses:
            mean = torch.stack(self._losses).double().mean().item()
            self._bad_loss |= not math.isfinite(mean)
            self.add_point("train_loss", mean)
            self._losses.clear()

    def validate(self, seed_data: SeedData) -> None:
        self.add_point("val_metric", validation_score(self.run, seed_data))

    def weight_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._weights) if self._sample.is_whole else self._sample.whole_norm()

    def add_point(self, curve: str, value: float) -> None:
        self.curves.setdefault(curve, []).append((self.run.step, value))

    def diverged(self) -> bool:
        """Whether any loss so far was not finite."""
        return self._bad_loss or not all(loss.isfinite() for loss in self._losses)

    def result(self, run_id: str, evaluation: Evaluation | None, seconds: float) -> RunResult:
        """Build the run's result. A run that diverged in training has no `evaluation`."""
        scores, facts = evaluation or (SplitScores(math.nan), model_facts(self.run.model, self.run.model))
        ok = scores.finite
        if ok:
            self.add_point("val_metric", scores.val)
        update_norm = weight_norm = None
        if ok and self._update_norms:
            update_norm = finite(torch.hstack(self._update_norms).double().mean().item())
            weight_norm = finite(self.weight_norm().item())
        return RunResult(
            run_id=run_id,
            status="ok" if ok else "diverged",
            val_metric=scores.val if ok else None,
            test_metric=scores.test if ok else None,
            test_blocks=scores.test_blocks if ok else None,
            metrics=scores.further if ok else None,
            update_norm=update_norm,
            weight_norm=weight_norm,
            seconds=seconds,
            curves={name: thinned(points) for name, points in {**self.run.logs, **self.curves}.items()},
            **self.run._work.counts(),
            **facts,
        )
