"""This module cuts a run into stretches of a few steps, and finds the state that each hands to the next.

The tracer and the parity check both use it, so a recording and the reference loop are cut at the same places
and give their tensors the same names.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from raybench.plugins.data import Split
from raybench.plugins.run import Run
from raybench.plugins.track import Track
from raybench.training.meter import Meter

STRETCH_STEPS = 8
MOST_ITEMS = 256
"""Of a longer list, such as a history, only the last items count as state."""
MOST_OBJECTS = 20_000
NO_STATE = (Run, Track, Split, type, FunctionType, ModuleType)

StatePath = tuple[str | int, ...]


def _state_of(run: Run) -> dict[StatePath, Any]:
    """Return the tensors and floats that the model, the optimizer and the idea hold, by the way to each."""
    found: dict[StatePath, Any] = {}
    seen: set[int] = set()
    waiting = deque[tuple[StatePath, Any]](
        ((name,), getattr(run, name)) for name in ("model", "optimizer", "idea")
    )
    while waiting and len(seen) < MOST_OBJECTS:
        path, value = waiting.popleft()
        if isinstance(value, float):
            found[path] = value
        elif id(value) not in seen:
            seen.add(id(value))
            if not isinstance(value, Tensor):
                waiting += [((*path, key), part) for key, part in _parts(value) if _may_hold_state(part)]
                continue
            found[path] = value
            if value.is_leaf and value.grad is not None:
                waiting.append(((*path, "grad"), value.grad))
    return found


def _may_hold_state(value: Any) -> bool:
    return bool(value) if isinstance(value, dict) else not (value is None or isinstance(value, int | str))


def _parts(value: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(value, list | tuple | deque):
        return islice(enumerate(value), max(0, len(value) - MOST_ITEMS), None)
    if not isinstance(value, dict):
        value = {} if isinstance(value, NO_STATE) else getattr(value, "__dict__", {})
    return ((key if type(key) is str else k, part) for k, (key, part) in enumerate(value.items()))


class StretchMeter(Meter):
    """A meter that calls `end_stretch` every few steps and at each pause."""

    _steps_in_stretch = 0

    def end_stretch(self) -> None:
        raise NotImplementedError

    def state(self) -> dict[StatePath, Any]:
        """Return the run's state, and the copy of its weights from which the next update is measured."""
        return {**_state_of(self.run), ("weights",): self._weights}

    def end_step(self) -> None:
        """This is called after each step, before the stretch ends."""

    def pause(self) -> None:
        super().read_losses()

    @contextmanager
    def step(self) -> Iterator[None]:
        with super().step():
            yield
        self.end_step()
        self._steps_in_stretch = (self._steps_in_stretch + 1) % STRETCH_STEPS
        if not self._steps_in_stretch:
            self.end_stretch()

    def read_losses(self) -> None:
        if self._steps_in_stretch:
            self._steps_in_stretch = 0
            self.end_stretch()
        self.pause()
