"""The inputs of a run: everything in which two runs of one arm can differ."""

import hashlib
import pickle
from typing import Any

import numpy as np
from torch import Tensor

from raybench.jobs import RunSpec
from raybench.plugins.data import tensors_in
from raybench.training.factory import SeedData

InputKey = tuple[Any, ...]
"""The name of a method of `RunInputs`, followed by its arguments."""

SPLITS = ("train", "val", "test")


def is_real(value: Any) -> bool:
    return isinstance(value, float | np.floating)


class RunInputs:
    """The knobs, data and track attributes of one run.

    A program refers to each of these by an `InputKey`, so replaying it for another run only means looking the
    same keys up in that run's inputs.
    """

    def __init__(self, spec: RunSpec, seed_data: SeedData) -> None:
        self.spec = spec
        self.seed_data = seed_data

    def __getitem__(self, source: InputKey) -> Any:
        return getattr(self, source[0])(*source[1:])

    def structure(self) -> str:
        """Describe what two runs must have in common before they can share a program."""
        knobs = {knob: float if is_real(value) else value for knob, value in sorted(self.spec.config.items())}
        data = [
            [_layout(tensor) for tensor in tensors_in(getattr(self.seed_data, s).tensors)] for s in SPLITS
        ]
        return repr((knobs, data, sorted(vars(self.seed_data.track))))

    def knob(self, name: str) -> float:
        value: Any = self.spec.config[name]
        return float(value)

    def data(self, split: str, position: int) -> Tensor:
        return tensors_in(getattr(self.seed_data, split).tensors)[position]

    def attribute(self, name: str) -> Any:
        """Return an attribute that the track's `data` method left on `self`."""
        value = vars(self.seed_data.track)[name]
        return float(value) if is_real(value) else value

    def attribute_kind(self, name: str) -> str:
        """Tensors and real numbers are inputs of a program. Anything else must be the same for every seed."""
        value = self.attribute(name)
        if isinstance(value, Tensor):
            return _layout(value)
        return "real" if is_real(value) else hashlib.sha256(pickle.dumps(value)).hexdigest()


def _layout(tensor: Tensor) -> str:
    return repr((tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type))
