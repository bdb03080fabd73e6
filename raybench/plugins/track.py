"""The contract for a track: a task, a model and the baseline's way of training it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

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
    epochs: int | None = 10
    """None says that `steps` is the budget, which a track must say if its own code reads `steps`."""
    steps: int | None = None
    """The budget as a number of updates, in place of `epochs`. The schedule spans it."""
    validate_every: int | None = None
    """The steps between the points of a confirmation run's validation curve. By default it has five."""
    batch_size: int = 64
    micro_batch_size: int | None = None
    """The most examples in one forward pass. A larger batch is split, and its gradients are accumulated."""
    eval_batch_size: int | None = None
    """The examples that are evaluated at a time. By default, as many as fit in a training step's memory."""
    loader_workers: int = 0
    """The processes that read a `Dataset`'s batches ahead. The batches do not depend on their number."""
    autocast: Literal["bf16"] | None = None
    """The mixed precision of the loss and of evaluation. Weights and gradients keep their own type."""
    compile: bool = False
    """Whether the model is trained under `torch.compile`."""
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

    def further_metrics(self, output: Any, y: Any) -> Mapping[str, Tensor]:
        """Other scores of each example, by name. Their means are stored, and decide nothing."""
        return {}

    def counted(self, y: Any) -> Tensor | None:
        """Which positions of a batch's targets count, such as `y != -100`, or None if all do.

        `criterion` and the metrics then give a value for each position, and every counted position weighs
        the same, whichever example it is in.
        """
        return None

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


def counted_losses(track: Track, output: Any, y: Any) -> Tensor:
    """Return the track's losses, scaled so that their mean is that of the positions which it counts."""
    losses = track.criterion(output, y)
    if (counted := track.counted(y)) is None:
        return losses
    if losses.shape != counted.shape:
        raise ValueError(
            f"the track's criterion must give a loss for each position, of shape {tuple(counted.shape)} "
            f"as `counted` has, but its shape is {tuple(losses.shape)}"
        )
    return torch.where(counted.bool(), losses, 0) * (counted.numel() / counted.count_nonzero().clamp(min=1))
