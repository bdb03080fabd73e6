"""The rules of each protocol as data, and the way that a protocol divides its error budget."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raybench.stats.pairs import Pairs
from raybench.stats.unpaired import Samples

ProtocolName = Literal["default", "lean", "v1"]


class PlannedLook(NamedTuple):
    """One planned look at the confirmation seeds."""

    seeds: int
    weight: float
    """The look's share of the error budget."""
    futile_above: float = 1.0
    """A p-value above this ends the comparison."""
    baseline_seeds: int | None = None
    """The number of the baseline's runs, where it differs from the idea's."""
    futile_below: float = -math.inf
    """A t statistic below this, signed so that a positive one favours the idea, ends the comparison."""

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of the baseline's runs and of the idea's."""
        return self.baseline_seeds or self.seeds, self.seeds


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
    """Whether the p-value is computed. Otherwise it is sampled, and must be strictly below the level."""
    finds_no_effect: bool
    """Whether a comparison can end with the verdict `no effect`."""
    measuring_seeds: int = 16
    """The seeds on which a speed-up is measured, and those of the first look at a ladder's trend."""
    retuning_seeds: int | None = None
    """The most tuning seeds for each config when a speed-up tunes the baseline for another length."""
    paired: bool = True
    """Whether the test is on pairs. Otherwise it is Student's, and the arms may differ in their runs."""
    tune_seeds: int = 4
    """The most seeds that a config is tuned on, unless the user says otherwise."""
    yardstick_seeds: int = 8
    """The seeds on which the trivial models are scored, which are those of the baseline's first look."""
    timed_looks: tuple[PlannedLook, ...] | None = None
    """The looks where the arms train in turn and so equally often, if the usual ones do not serve."""

    @property
    def test(self) -> type[Pairs] | type[Samples]:
        """The class that holds two arms' scores and tests them."""
        return Pairs if self.paired else Samples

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


_LEAN_LOOKS = (
    PlannedLook(1, 0.0, baseline_seeds=4, futile_below=-0.5),
    PlannedLook(2, 0.3, baseline_seeds=4, futile_below=0.3),
    PlannedLook(4, 0.3, baseline_seeds=6, futile_below=0.8),
    PlannedLook(8, 0.4, baseline_seeds=10),
)


def protocol_named(name: ProtocolName | Literal["exact"]) -> ProtocolName:
    """Return a protocol's own name. The default one is also called `exact`."""
    return "default" if name == "exact" else name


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
    "lean": Rules(
        looks=_LEAN_LOOKS,
        fixed_set_looks=_LEAN_LOOKS,
        tunes_on_test=False,
        extensions=3,
        evens_tuning=True,
        cross_checks=False,
        corrects=True,
        exact_test=True,
        finds_no_effect=True,
        paired=False,
        tune_seeds=2,
        yardstick_seeds=4,
        measuring_seeds=4,
        retuning_seeds=2,
        timed_looks=(
            PlannedLook(2, 0.0, futile_below=-0.5),
            PlannedLook(3, 0.3, futile_below=0.3),
            PlannedLook(5, 0.3, futile_below=0.8),
            PlannedLook(9, 0.4),
        ),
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
