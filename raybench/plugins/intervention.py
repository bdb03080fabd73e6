"""The contract for an idea. With nothing overridden it is the baseline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from raybench.plugins.base import PluginBase
from raybench.plugins.data import Batch
from raybench.plugins.streamed import StreamedSplit

if TYPE_CHECKING:
    from raybench.plugins.predictions import Prediction
    from raybench.plugins.run import Run
    from raybench.plugins.track import Track

HOOKS = ("model", "optimizer", "lr_scale", "batches", "loss", "gradients", "step", "predictor", "fit")


class Backward(Protocol):
    def __call__(self, batch: Batch | None = None, *, accumulate: bool = False) -> Tensor:
        """Clear the gradients unless accumulating, evaluate `loss`, back-propagate, and return the loss."""


class Intervention(PluginBase):
    """A change to how a track's model is trained. Each run gets a new instance; state lives on `self`."""

    track: str | type[Track] = "tabular"
    """The track it is tried on unless the sweep names one."""
    space: Mapping[str, Any] = {}
    """Its own knobs, read as `run.hp.<knob>`. The learning rate is tuned without being listed."""
    predictions: Sequence[Prediction] = ()
    """The mechanism signature: what should show in training if the idea works as claimed."""
    tags: Mapping[str, Any] = {}
    """Labels for its verdicts, such as its source paper. They add to those of its base classes."""

    def model(self, run: Run, model: nn.Module) -> nn.Module:
        """Change or replace the track's newly initialised model."""
        return model

    def optimizer(self, run: Run, model: nn.Module) -> Optimizer | Sequence[Optimizer]:
        return run.track.optimizer(run, model)

    def lr_scale(self, run: Run, progress: float) -> float:
        """What multiplies each group's rate as `progress` goes from 0 to 1."""
        return run.track.lr_scale(progress)

    def batches(self, run: Run) -> Iterable[Batch]:
        """One epoch's batches, in the order that both arms share."""
        done, run._skip = run._skip, 0
        if isinstance(run.train, StreamedSplit):
            yield from run.train.in_order(run.epoch, run.hp.batch_size, done)
        else:
            yield from run.train.batches(run.order().split(run.hp.batch_size)[done:])

    def loss(self, run: Run, batch: Batch) -> Tensor:
        return run.criterion(run.track.forward(run.model, batch.x), batch.y).mean()

    def gradients(self, run: Run) -> None:
        """Change the gradients in place. Runs after each `backward()`."""

    def step(self, run: Run, backward: Backward) -> None:
        """One update on `run.batch`."""
        if isinstance(run.optimizer, LBFGS):
            run.optimizer.step(backward)
        else:
            backward()
            run.optimizer.step()

    def predictor(self, run: Run) -> nn.Module | Iterator[nn.Module]:
        """What is evaluated. It may `yield` the module, and undo its changes afterwards."""
        return run.model

    def fit(self, run: Run) -> nn.Module:
        """Replace the gradient loop altogether. No learning rate is tuned."""
        raise NotImplementedError

    def self_check(self) -> None:
        """Assert the idea's mathematics. Runs once, before any training."""


def overrides(idea: type[Intervention], hook: str) -> bool:
    return getattr(idea, hook) is not getattr(Intervention, hook)
