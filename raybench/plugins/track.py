"""The contract for a track: a task, a model and the baseline's way of training it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raybench.plugins.base import PluginBase
from raybench.plugins.data import Data, collate
from raybench.plugins.description import Sampling

if TYPE_CHECKING:
    from raybench.plugins.run import Run


class Track(PluginBase):
    """Owns the data, the model, the loss, the metric and the baseline.

    Each seed gets its own instance, so `data` may leave on `self` what `metric` needs, such as a scale.
    A knob sets the attribute of the same name, so `model` can read a knob `width` as `self.width`.
    """

    task: str = "regression"
    """What the targets are, for ideas that fit only some tracks: "regression" or "classification"."""
    model_name: str = "model"
    metric_name: str = "loss"
    lower_is_better: bool = True
    sampling: Sampling = "fresh"
    """What a new seed does to the data: draws it afresh, splits one set anew, or keeps a fixed test set."""
    epochs: int = 10
    steps: int | None = None
    """The budget as a number of updates, in place of `epochs`. The schedule spans it."""
    validate_every: int | None = None
    """The steps between the points of a confirmation run's validation curve. By default it has five."""
    batch_size: int = 64
    grid: Mapping[str, Any] = {"lr": [0.001, 0.003, 0.01, 0.03], "weight_decay": [0.0, 1e-4, 1e-3]}

    def data(self, seed: int) -> Data:
        """The three splits. The global generators of torch, NumPy and Python are seeded with `seed`."""
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> Any:
        """A `Dataset`'s examples as one batch: `(x, y)`, or a dict with a `label`. Override it to pad."""
        return collate(examples)

    def model(self) -> nn.Module:
        """A newly initialised model. Called after `data`."""
        raise NotImplementedError

    def criterion(self, output: Any, y: Any) -> Tensor:
        """The training loss of each example."""
        raise NotImplementedError

    def forward(self, model: nn.Module, x: Any) -> Any:
        """The model's output. A tuple of inputs is passed as arguments and a dict as keywords."""
        if isinstance(x, Mapping):
            return model(**x)
        return model(*x) if isinstance(x, tuple | list) else model(x)

    def metric(self, output: Any, y: Any) -> Tensor:
        """The score of each example, along the first axis."""
        return self.criterion(output, y)

    def summarise(self, scores: Tensor) -> float:
        """One score from those of a split's examples. Override it for a metric that is not a mean."""
        return scores.double().mean().item()

    def optimizer(self, run: Run, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters(), lr=run.hp.lr, weight_decay=run.hp.weight_decay)

    def lr_scale(self, progress: float) -> float:
        """The schedule: what multiplies the rate as `progress` goes from 0 to 1."""
        return 1.0

    def linear_features(self, x: Any) -> Tensor | None:
        """What the linear yardstick sees of a batch's inputs, or None where a linear model means nothing."""
        return x.reshape(len(x), -1) if isinstance(x, Tensor) and x.is_floating_point() else None
