"""The rules of each protocol as data, and the way that a protocol divides its error budget."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

ProtocolName = Literal["default", "v1"]


class PlannedLook(NamedTuple):
    """One planned look at the confirmation seeds."""

    seeds: int
    weight: float
    """The look's share of the error budget."""
    futile_above: float = 1.0
    """A p-value above this ends the comparison."""


@dataclass(frozen=True)
class Rules:
    """Everything in which one protocol differs from another. Code reads these fields, and never a name."""

    looks: tuple[PlannedLook, ...]
    fixed_set_looks: tuple[PlannedLook, ...]
    """The looks on a fixed test set. They all share its luck, so the last has nearly all the weight."""
    tunes_on_test: bool
    """Whether configs are chosen on the test split of the first confirmation seeds."""
    extensions: int
    """How many times a grid may grow by one step when its best value is at an edge."""
    evens_tuning: bool
    """Whether the baseline goes on to try the idea's rates, and at least as many configs."""
    cross_checks: bool
    """Whether the losing arm is run again at other configs before a claim is made."""
    corrects: bool
    """Whether the comparisons of a sweep share one error budget, by Holm's method."""
    exact_test: bool
    """Whether the p-value is the exact one. Otherwise it is sampled, and must be strictly below the level."""
    finds_no_effect: bool
    """Whether a comparison can end with the verdict `no effect`."""
    measuring_seeds: int = 16
    """The seeds on which a speed-up is measured, and those of the first look at a ladder's trend."""
    retuning_seeds: int | None = None
    """The most tuning seeds for each config when a speed-up tunes the baseline for another length."""

    def alpha_shares(self, comparisons: int, replication: int | None = None) -> int:
        """Return the number by which `ALPHA` is divided to give one comparison's level.

        `comparisons` is how many of the sweep's comparisons are not rejected yet. A lake's j-th replication
        has the level `ALPHA / (j(j+1))` whatever else is in its sweep, and those levels add up to `ALPHA`.

        >>> RULES["default"].alpha_shares(3), RULES["default"].alpha_shares(3, replication=4)
        (3, 20)
        """
        if replication:
            return replication * (replication + 1)
        return max(1, comparisons) if self.corrects else 1


RULES: dict[ProtocolName, Rules] = {
    "default": Rules(
        looks=(
            PlannedLook(8, 0.2),
            PlannedLook(16, 0.2, 0.5),
            PlannedLook(32, 0.3, 0.1),
            PlannedLook(64, 0.3),
        ),
        fixed_set_looks=(PlannedLook(16, 0.02, 0.5), PlannedLook(32, 0.02, 0.2), PlannedLook(64, 0.96)),
        tunes_on_test=False,
        extensions=3,
        evens_tuning=True,
        cross_checks=True,
        corrects=True,
        exact_test=True,
        finds_no_effect=True,
    ),
    "v1": Rules(
        looks=(PlannedLook(8, 1.0),),
        fixed_set_looks=(PlannedLook(8, 1.0),),
        tunes_on_test=True,
        extensions=0,
        evens_tuning=False,
        cross_checks=False,
        corrects=False,
        exact_test=False,
        finds_no_effect=False,
    ),
}
