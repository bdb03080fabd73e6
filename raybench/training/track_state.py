"""Keeps a track's scoring out of the reach of an idea's hooks."""

import dis
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType

from torch import nn

from raybench.errors import InputError
from raybench.plugins.track import Track
from raybench.training.state import SavedState

NOT_SCORING = ("__init__", "data", "model")
COPIED_BYTES = 8 << 20


class TrackState:
    """A track as it stood when it had made the run's model: its attributes, its class and its globals.

    `tracks` are the instances that stand for it. The model is left out, since it is the idea's to change.
    """

    def __init__(self, tracks: Sequence[Track], model: nn.Module) -> None:
        classes = type(tracks[0]).__mro__
        makers = [vars(kind).get(name) for kind in classes for name in (*NOT_SCORING, "optimizer")]
        skip = [*makers, *model.modules(), *model.parameters(), *model.buffers()]
        self.saved = SavedState(tracks, skip=skip, tensors="untrained", budget=COPIED_BYTES)
        self._attributes = vars(tracks[0])
        self._running = {
            name
            for kind in classes
            for method, value in vars(kind).items()
            if method not in NOT_SCORING and hasattr(value, "__code__")
            for name in _attributes_set_by(value.__code__)
        }
        """The attributes that the track itself updates while it trains, which keep their present values."""

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Set aside all that has been done to the track since, and bring it back afterwards."""
        running = {name: self._attributes[name] for name in self._running & self._attributes.keys()}
        with self.saved.rewound() as whole:
            if not whole:
                raise InputError(
                    "The run changed a large tensor of the track in place, so it cannot be scored as the "
                    "track meant.",
                    "Work on a copy of it.",
                )
            self._attributes.update(running)
            yield


@cache
def _attributes_set_by(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")
