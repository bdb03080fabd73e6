"""What a hook sees of the run in progress."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from raybench.errors import InputError
from raybench.plugins.data import Batch, Split
from raybench.plugins.streamed import StreamedSplit
from raybench.plugins.streams import stream_seed
from raybench.plugins.track import Track, counted_losses

if TYPE_CHECKING:
    from raybench.plugins.intervention import Intervention
    from raybench.training.examples import EvaluationBatch
    from raybench.training.frozen import Checksum
    from raybench.training.track_state import TrackState
    from raybench.training.work import Work

_NOT_NUMBERS = (str, list, tuple, dict, type(None))


def epoch_order(seed: int, epoch: int, examples: int) -> Tensor:
    generator = torch.Generator().manual_seed(stream_seed(seed, f"order/{epoch}"))
    return torch.randperm(examples, generator=generator)


class Knobs:
    """A run's config, read as attributes or by key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getitem__(self, knob: str) -> Any:
        return getattr(self, knob)

    def __getattr__(self, knob: str) -> Any:
        raise AttributeError(
            f"run.hp has no knob {knob!r}: add it to `space`. It has {', '.join(vars(self))}."
        )

    def __repr__(self) -> str:
        return f"Knobs({vars(self)})"


class HasFolder(Protocol):
    """What a run needs of the process that trains it."""

    @property
    def folder(self) -> Path: ...


class Run:
    """One arm trained with one config on one seed. The test split cannot be reached from it."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    """The idea's optimizer. A list of them acts as one, with all their `param_groups`."""
    batch: Batch
    idea: Intervention
    """This run's instance, for probes that read its state."""
    _context: HasFolder
    _work: Work
    _frozen: dict[str, Checksum]
    _evaluation_batch: EvaluationBatch
    _track_state: TrackState

    def __init__(
        self,
        track: Track,
        config: Mapping[str, Any],
        seed: int,
        train: Split,
        val: Split,
        steps: int | None = None,
    ) -> None:
        """`steps` is the budget, unless that is in epochs."""
        self.track = track
        defaults = {"weight_decay": 0.0, "epochs": track.epochs, "batch_size": track.batch_size}
        self.hp = Knobs({**defaults, **config})
        self.seed = seed
        self.device = train.device
        self.train = train.for_run()
        self.step = 0
        streamed = isinstance(train, StreamedSplit)
        if streamed and steps is None:
            raise InputError(
                "The training split is a stream, so an epoch has no known length.",
                "Give the track a budget such as `steps = 10_000`, in place of `epochs`.",
            )
        steps_in_epoch = steps if streamed and steps else math.ceil(len(train) / self.hp.batch_size)
        self.budget_in_steps = steps is not None
        self.steps: int = self.hp.epochs * steps_in_epoch if steps is None else steps
        if steps is not None:
            vars(self.hp).update(steps=steps, epochs=math.ceil(steps / steps_in_epoch))
        self.epoch = 0
        self.position = 0
        """How many of this epoch's batches have been trained on."""
        self._skip = 0
        """How many batches the default `batches` hook leaves out when it is next called, as on resuming."""
        self.generator = torch.Generator(self.device).manual_seed(stream_seed(seed, "idea"))
        """The idea's own random stream, on `device`."""
        self.logs: dict[str, list[tuple[int, Any]]] = {}
        self.stopped = False
        self.read_validation = False
        self._val = val.for_run()

    @property
    def val(self) -> Split:
        """The validation split. Using it outside a probe is reported, since the baseline does not."""
        self.read_validation = True
        return self._val

    @property
    def folder(self) -> Path:
        """An empty folder of this run's own. It is deleted when the run ends."""
        return self._context.folder

    def order(self) -> Tensor:
        """This epoch's order of the training examples, the same on both arms."""
        return epoch_order(self.seed, self.epoch, len(self.train)).to(self.device)

    def criterion(self, output: Any, y: Any) -> Tensor:
        """The track's loss for each example, or each position. Those that it does not count are zero."""
        return counted_losses(self.track, output, y)

    def log(self, name: str, value: float | Tensor) -> None:
        """Record a number at this step. It lands in the lake's curves, and probes can read it."""
        is_array = isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) != 1
        if is_array or isinstance(value, _NOT_NUMBERS) or not isinstance(name, str):
            raise TypeError(f"run.log takes a name and one number, not {name!r} and {reprlib.repr(value)}")
        kept = value.detach().clone() if isinstance(value, Tensor) else value
        self.logs.setdefault(name, []).append((self.step, kept))

    def logged(self, name: str) -> list[float] | None:
        """The values logged under `name`, or None if this arm logs no such thing."""
        return [float(value) for _, value in self.logs[name]] if name in self.logs else None

    def stop(self) -> None:
        """End training after this step."""
        self.stopped = True
