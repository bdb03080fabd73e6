"""The output layout says where a run's figures lie in a lane's memory, and builds a result from them."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raybench.jobs import RunResult
from raybench.lanes.ir import Kept, Stage, View
from raybench.lanes.run_inputs import RunInputs
from raybench.lanes.run_state import StatePath
from raybench.training.examples import ExampleScores
from raybench.training.meter import finite
from raybench.training.results import thinned
from raybench.training.scoring import SplitScores, saved_weights, summarise


class Counts(NamedTuple):
    """The counters of a run at a moment when it may end: at a pause, or after its last evaluation."""

    step: int
    losses: int
    logged: dict[str, int]
    fields: dict[str, Any]
    """The fields of the run's result that count its work and describe its model."""


class Stretch(NamedTuple):
    """The end of a stretch of a few steps, where the parity check compares a lane with the reference loop."""

    end: int
    """How many calls have been made."""
    steps: int
    losses: int
    logged: dict[str, int]
    state: dict[StatePath, View]
    """The tensors that later calls use, with their addresses as offsets."""


class Scoring(NamedTuple):
    """The place of one evaluation's scores, one for each example, among the kept bytes."""

    scores: Kept
    further: dict[str, Kept]
    nans: list[Kept]
    """Whether each of the model's outputs held NaN."""

    def read(self, kept: np.ndarray) -> ExampleScores | None:
        if any(kept[flag.offset] for flag in self.nans):
            return None
        further = {name: tensor_at(kept, where) for name, where in self.further.items()}
        return ExampleScores(tensor_at(kept, self.scores), further)


def tensor_at(kept: np.ndarray, where: Kept) -> Tensor:
    tensor = torch.empty(where.shape, dtype=where.dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = kept[where.offset : where.offset + tensor.nbytes]
    return tensor


@dataclass
class OutputLayout:
    """The places of a run's losses, norms, logs, scores and weights among a lane's kept bytes.

    The tracer fills it in. A single number is kept as a float64, and its place is an index into the kept
    bytes read as an array of float64.
    """

    losses: list[int] = field(default_factory=list)
    update_norms: list[int] = field(default_factory=list)
    weight_norm: int = 0
    logs: dict[str, list[tuple[int, Any]]] = field(default_factory=dict)
    pauses: list[Counts] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    curve: dict[int, Scoring] = field(default_factory=dict)
    """By the position of the pause."""
    val: Scoring | None = None
    test: Scoring | None = None
    rows_interact: Kept | None = None
    end: Counts | None = None
    weights: dict[str, Any] = field(default_factory=dict)

    def result(self, inputs: RunInputs, kept: np.ndarray, stages: frozenset[Stage]) -> RunResult:
        """Build the result that the reference loop would give, from a replayed lane's kept bytes.

        A lane always runs to the end, but the reference loop stops at the first pause whose loss is not
        finite. The result of such a run is therefore cut off there.
        """
        assert self.val
        assert self.end
        track, numbers = inputs.seed_data.track, kept.view(np.float64)
        losses, counts, done = numbers[self.losses], self.end, 0
        curves: dict[str, list[tuple[int, Any]]] = {}
        scores: SplitScores | None = None
        score_test = Stage.TEST in stages
        for pause, ended in enumerate(self.pauses):
            if ended.losses > done:
                with np.errstate(all="ignore"):
                    mean = float(losses[done : ended.losses].sum()) / (ended.losses - done)
                done = ended.losses
                curves.setdefault("train_loss", []).append((ended.step, mean))
                if not math.isfinite(mean):
                    scores, counts = SplitScores(math.nan), ended
                    break
            if Stage.CURVE in stages and pause in self.curve:
                point = summarise(track, self.curve[pause].read(kept), None, False).val
                curves.setdefault("val_metric", []).append((ended.step, point))
        if scores is None:
            test = self.test.read(kept) if score_test and self.test else None
            targets = (inputs.seed_data.test.tensors or ())[1:]
            scores = summarise(track, self.val.read(kept), test, score_test, targets)
        ok = scores.finite
        if ok:
            curves.setdefault("val_metric", []).append((counts.step, scores.val))
        update_norm = weight_norm = None
        if ok and self.update_norms:
            update_norm = finite(float(numbers[self.update_norms].mean()))
            weight_norm = finite(float(numbers[self.weight_norm]))
        logs = {
            name: [
                (step, numbers[v.offset // 8] if isinstance(v, Kept) else v)
                for step, v in self.logs[name][:n]
            ]
            for name, n in counts.logged.items()
        }
        return RunResult(
            run_id=inputs.spec.run_id,
            status="ok" if ok else "diverged",
            val_metric=scores.val if ok else None,
            test_metric=scores.test if ok else None,
            test_blocks=scores.test_blocks if ok else None,
            metrics=scores.further if ok else None,
            update_norm=update_norm,
            weight_norm=weight_norm,
            reads_other_rows=bool(kept[rows.offset])
            if (rows := self.rows_interact) and ok and score_test
            else None,
            seconds=0.0,
            curves={name: thinned(points) for name, points in {**logs, **curves}.items()},
            weights=self._weights(kept) if ok and Stage.WEIGHTS in stages else None,
            **counts.fields,
        )

    def _weights(self, kept: np.ndarray) -> bytes:
        return saved_weights(
            {k: tensor_at(kept, v) if isinstance(v, Kept) else v for k, v in self.weights.items()}
        )
