"""How far a sweep has come, and a guess at how much is left."""

import time
from collections.abc import Callable, Mapping

from raybench.engine.demand import Demand
from raybench.inputs.comparisons import PlannedComparison
from raybench.protocol.design import Design
from raybench.protocol.needs import Need
from raybench.protocol.tuning import opening_configs
from raybench.report.progress import Status

TYPICAL_SEEDS = 24
"""What a sequential comparison takes on average, with an effect or without one."""


class Tally:
    def __init__(
        self, pairings: Mapping[int, PlannedComparison], design: Design, demand: Demand, size: int
    ) -> None:
        self.notes: list[str] = []
        """Things to tell the user, which whoever shows them removes."""
        self._demand = demand
        self._size = size
        self._tune_seeds = design.tune_seeds
        self._seeds = min(design.looks[-1][0], design.seeds or TYPICAL_SEEDS)
        self._tuning_left = {
            index: design.tune_seeds * len(opening_configs(pairing.plan.idea, design, design.budget))
            for index, pairing in pairings.items()
        }
        self._seeds_asked = dict.fromkeys(pairings, 0)
        self._trained = 0
        self._first_pack: tuple[float, int] | None = None

    def asked(self, index: int, needs: list[Need]) -> None:
        for need in needs:
            if need.phase == "confirm":
                self._seeds_asked[index] = len(need.seeds)
            elif need.role == "idea":
                self._tuning_left[index] = max(0, self._tuning_left[index] - self._tune_seeds)

    def trained(self, runs: int) -> None:
        self._trained += runs
        # The pace is taken from the first pack on, since start-up does not recur.
        self._first_pack = self._first_pack or (time.monotonic(), runs)

    def status(self, is_open: Callable[[int], bool]) -> Status:
        still_open = list(filter(is_open, self._tuning_left))
        ahead = [max(0, self._seeds - self._seeds_asked[index]) for index in still_open]
        # The baseline's runs are shared, so they count once.
        remaining = len(self._demand) + sum(ahead) + max(ahead, default=0)
        remaining += sum(self._tuning_left[index] for index in still_open)
        seconds_left = None
        if self._first_pack and self._trained > self._first_pack[1]:
            since, uncounted = self._first_pack
            seconds_left = remaining * (time.monotonic() - since) / (self._trained - uncounted)
        cached = max(0, len(self._demand.used) - len(self._demand) - self._trained)
        return Status(
            self._trained, cached, remaining, self._size - len(still_open), self._size, seconds_left
        )
