"""A clock for time-outs, which stands still while the machine or this process is paused."""

import time

TICK_SECONDS = 0.5
"""Whoever waits on the clock must read it at least this often."""
LONGEST_GAP = 2 * TICK_SECONDS


class AwakeClock:
    """Counts seconds, but takes a long gap between two readings for a pause and leaves it out."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, LONGEST_GAP)
        return self._seconds
