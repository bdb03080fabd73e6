"""This module watches the random generators while a run is recorded, for draws that cannot be replayed."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from raybench.lanes import compat
from raybench.lanes.refusal import line_of
from raybench.plugins.locations import is_users

FOREIGN_DRAW = "draws from the global generator of NumPy or Python: use torch's, or run.generator"


class ForeignDraw(Exception):
    """NumPy's or Python's global generator was used, by a line that is not known yet."""


def global_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _foreign_state() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


class GeneratorWatch:
    """A watch on the states of all generators, which notices any change but the recorded draws."""

    def __init__(self, device: torch.device) -> None:
        self._generators = global_generators(device)
        self._own: torch.Generator | None = None
        self.accept_all()

    def adopt(self, own: torch.Generator) -> None:
        self._own = own
        self._generators.append(own)
        self.accept_draws()

    def is_own(self, generator: Any) -> bool:
        return self._own is not None and compat.is_same_generator(generator, self._own)

    def knows(self, generator: Any) -> bool:
        return any(compat.is_same_generator(generator, known) for known in self._generators)

    def accept_draws(self) -> None:
        self._states = [generator.get_state() for generator in self._generators]

    def accept_all(self) -> None:
        self.accept_draws()
        self._foreign = _foreign_state()

    def torch_was_reseeded(self) -> bool:
        return not all(map(torch.equal, self._states, (g.get_state() for g in self._generators)))

    def check_foreign(self) -> None:
        if _foreign_state() != self._foreign:
            raise ForeignDraw

    @contextmanager
    def line_by_line(self, refuse: Callable[[str, str], NoReturn]) -> Iterator[None]:
        """Find the line that draws from a foreign generator. Slow, so only for when one is known to."""
        last = ""

        def follow(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            if not is_users(frame.f_code.co_filename):
                return None
            if _foreign_state() != self._foreign:
                refuse(FOREIGN_DRAW, last)
            last = line_of(frame, frame.f_lineno)
            return follow

        before = sys.gettrace()
        sys.settrace(follow)
        try:
            yield
        finally:
            sys.settrace(before)
