"""What a run reports: where each figure lies among a lane's kept bytes, and how they become a result."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raybench.jobs import RunResult
from raybench.lanes.given import Given
from raybench.lanes.recording import Kept, Stage
from raybench.training.meter import finite, thinned
from raybench.training.scoring import Scores, saved_weights, summarise


class Tally(NamedTuple):
    """The counts at a moment when a run may end."""

    step: int
    steps: int
    examples: int
    backward_passes: int
    logged: dict[str, int]
    read_validation: bool
    model: dict[str, Any]


class Scoring(NamedTuple):
    scores: Kept
    nans: list[Kept]
    """Whether each of the model's outputs held NaN."""

    def read(self, kept: np.ndarray) -> Tensor | None:
        if any(kept[flag.offset] for flag in self.nans):
            return None
        return tensor_at(kept, self.scores)


def tensor_at(kept: np.ndarray, where: Kept) -> Tensor:
    tensor = torch.empty(where.shape, dtype=where.dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = kept[where.offset : where.offset + tensor.nbytes]
    return tensor


@dataclass
class Ledger:
    """Single numbers are kept as float64, and listed by their position among such."""

    losses: list[int] = field(default_factory=list)
    update_norms: list[int] = field(default_factory=list)
    weight_norm: int = 0
    logs: dict[str, list[tuple[int, Any]]] = field(default_factory=dict)
    epochs: list[Tally] = field(default_factory=list)
    curve: dict[int, Scoring] = field(default_factory=dict)
    """By epoch."""
    val: Scoring | None = None
    test: Scoring | None = None
    end: Tally | None = None
    weights: dict[str, Any] = field(default_factory=dict)

    def result(self, given: Given, kept: np.ndarray, stages: frozenset[Stage]) -> RunResult:
        """The same as the reference loop's, which stops after the first epoch whose loss is not finite."""
        assert self.val
        assert self.end
        track, numbers = given.seed_data.track, kept.view(np.float64)
        losses, tally, done = numbers[self.losses], self.end, 0
        curves: dict[str, list[tuple[int, Any]]] = {}
        scores: Scores | None = None
        score_test = Stage.TEST in stages
        for epoch, ended in enumerate(self.epochs):
            if ended.backward_passes > done:
                with np.errstate(all="ignore"):
                    mean = float(losses[done : ended.backward_passes].sum()) / (ended.backward_passes - done)
                done = ended.backward_passes
                curves.setdefault("train_loss", []).append((ended.step, mean))
                if not math.isfinite(mean):
                    scores, tally = Scores(math.nan), ended
                    break
            if Stage.CURVE in stages and epoch in self.curve:
                point = summarise(track, self.curve[epoch].read(kept), None, False).val
                curves.setdefault("val_metric", []).append((ended.step, point))
        if scores is None:
            test = self.test.read(kept) if score_test and self.test else None
            scores = summarise(track, self.val.read(kept), test, score_test)
        ok = scores.finite
        if ok:
            curves.setdefault("val_metric", []).append((tally.step, scores.val))
        update_norm = weight_norm = None
        if ok and self.update_norms:
            update_norm = finite(float(numbers[self.update_norms].mean()))
            weight_norm = finite(float(numbers[self.weight_norm]))
        logs = {
            name: [
                (step, numbers[v.offset // 8] if isinstance(v, Kept) else v)
                for step, v in self.logs[name][:n]
            ]
            for name, n in tally.logged.items()
        }
        return RunResult(
            run_id=given.spec.run_id,
            status="ok" if ok else "diverged",
            val_metric=scores.val if ok else None,
            test_metric=scores.test if ok else None,
            test_blocks=scores.test_blocks if ok else None,
            steps=tally.steps,
            examples=tally.examples,
            backward_passes=tally.backward_passes,
            update_norm=update_norm,
            weight_norm=weight_norm,
            read_validation=tally.read_validation,
            seconds=0.0,
            curves={name: thinned(points) for name, points in {**logs, **curves}.items()},
            weights=self._weights(kept) if ok and Stage.WEIGHTS in stages else None,
            **tally.model,
        )

    def _weights(self, kept: np.ndarray) -> bytes:
        return saved_weights(
            {k: tensor_at(kept, v) if isinstance(v, Kept) else v for k, v in self.weights.items()}
        )
