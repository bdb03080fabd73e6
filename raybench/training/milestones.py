"""The steps at which a run pauses to read its losses, and those at which it adds to its validation curve."""

import math
from collections.abc import Container

from raybench.plugins.run import Run

VALIDATION_POINTS = 5
LOSS_POINTS = 50
"""A budget in steps may be a fraction of an epoch, so its training curve has about this many points."""


class Milestones:
    """Says when a run pauses. It pauses alike in tuning, and only validates if `curve` is set."""

    def __init__(self, run: Run, curve: bool) -> None:
        self._run, self._curve = run, curve
        self._validation_steps: Container[int] = ()
        self._validation_epochs: Container[int] = ()
        if every := run.track.validate_every:
            self._validation_steps = range(every, run.steps, every)
        elif run.budget_in_steps:
            self._validation_steps = _evenly_within(run.steps)
        else:
            self._validation_epochs = {end - 1 for end in _evenly_within(run.hp.epochs)}
        stride = math.ceil(run.steps / LOSS_POINTS)
        self._loss_steps = range(stride, run.steps, stride) if run.budget_in_steps else range(0)

    def spent(self) -> bool:
        """Return whether a budget in steps is used up, which may be in the middle of an epoch."""
        return self._run.budget_in_steps and self._run.step >= self._run.steps

    def is_last_epoch(self) -> bool:
        """Under a budget in steps the epochs go on for as long as they give batches."""
        run = self._run
        return not run.position if run.budget_in_steps else run.epoch + 1 >= run.hp.epochs

    def pauses_after_step(self) -> bool:
        return self._run.step in self._loss_steps or self._run.step in self._validation_steps

    def validates_after_step(self) -> bool:
        return self._curve and self._run.step in self._validation_steps

    def pauses_after_epoch(self) -> bool:
        return not self._run.budget_in_steps

    def validates_after_epoch(self) -> bool:
        return self._curve and self._run.epoch in self._validation_epochs


def _evenly_within(length: int) -> set[int]:
    """The end is left out, since every run is scored there."""
    return {math.ceil(length * k / VALIDATION_POINTS) for k in range(1, VALIDATION_POINTS)} - {length}
