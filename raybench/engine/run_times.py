"""Estimates how long a run will take, from those of its sweep that are finished."""

from collections import defaultdict
from statistics import median

from raybench.protocol.comparison import Comparison, Phase
from raybench.protocol.design import Design
from raybench.protocol.outcome import ArmKey

HOUR = 3600.0


class RunTimes:
    """The device hours of finished runs, by track and arm. Runs under `--tune-at` are kept apart."""

    def __init__(self, design: Design, devices: float) -> None:
        """`devices` is the number of devices that one run takes."""
        self.devices = devices
        self._shortened = bool(design.tune_at)
        self._hours: defaultdict[tuple[str, str | None, bool], dict[str, float]] = defaultdict(dict)
        self._medians: dict[tuple[str, str | None, bool], float] = {}

    def add(self, track_id: str, arm_id: str, phase: Phase, run_id: str, seconds: float) -> None:
        """Take note of a run that did not diverge, and so had its full length."""
        for arm in (arm_id, None):
            key = track_id, arm, self._shortened and phase == "tune"
            self._hours[key][run_id] = seconds * self.devices / HOUR
            self._medians.pop(key, None)

    def estimate(self, track_id: str, arm_id: str, phase: Phase) -> float | None:
        """Return the median of the arm's runs, or else of all the track's, or None if there are none."""
        for arm in (arm_id, None):
            if (key := (track_id, arm, self._shortened and phase == "tune")) in self._hours:
                if key not in self._medians:
                    self._medians[key] = median(self._hours[key].values())
                return self._medians[key]
        return None

    def of(self, comparison: Comparison, role: ArmKey, phase: Phase) -> float | None:
        return self.estimate(comparison.track.id, comparison.arm(role).id, phase)
