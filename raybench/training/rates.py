"""Applies a schedule to the learning rates, without undoing what a hook or a scheduler has done to them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


@dataclass
class _Rate:
    """One group's rate before the schedule, the factor last applied to it, and the product that was set."""

    unscaled: Any
    scale: Any = 1.0
    scheduled: Any = None


class Rates:
    """Keeps each group's rate at its own rate times the schedule's factor.

    A rate that something else has set stands, and the schedule goes on from it in proportion, as torch's
    chained schedulers do. A group that is added later follows the schedule like the others.
    """

    def __init__(self) -> None:
        self._rates: dict[tuple[Optimizer, int], _Rate] = {}

    def apply(self, optimizers: list[Optimizer], scale: float) -> None:
        """Set the rates for the next step."""
        groups = {(one, k): group for one in optimizers for k, group in enumerate(one.param_groups)}
        self._rates = {key: self._rates.get(key) or self._new(group["lr"]) for key, group in groups.items()}
        for key, group in groups.items():
            rate, found = self._rates[key], group["lr"]
            # Identity is compared, since lanes would have to guard a comparison of values.
            if found is not rate.scheduled or isinstance(found, Tensor):
                if rate.scale != 0:
                    rate.unscaled = found / rate.scale
                elif found != 0:
                    rate.unscaled = found
            rate.scale = scale
            rate.scheduled = group["lr"] = rate.unscaled * scale

    def _new(self, found: Any) -> _Rate:
        """A new group that was given another's present rate has the schedule in it already."""
        for rate in self._rates.values():
            if found is rate.scheduled:
                return _Rate(rate.unscaled, rate.scale, found)
        return _Rate(found, scheduled=found)
