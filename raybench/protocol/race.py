"""The losing arm's best shot: a race of its near-best configs on more tuning seeds.

Four tuning seeds cannot tell apart configs that 32 confirmation seeds can. So when two arms are equally good,
the one whose tuning was luckier would win. The race chooses again, on as many seeds as the look has. It sees
only the validation split, and the claim must then hold against each of its finalists.
"""

import math
import statistics
from collections.abc import Iterable

from raybench.plugins.space import Config, canonical
from raybench.protocol.local_search import most_nearby, search_nearby
from raybench.protocol.needs import Asking
from raybench.protocol.plan import Plan, Space
from raybench.protocol.tuning import Search, Tried
from raybench.stats.pairs import Pairs

RUNS_A_STAGE = 48
"""Each stage doubles the seeds, for as many configs as this many more runs allow."""
FEWEST_PLACES = 4
"""A stage has room for at least this many configs, however many seeds it adds."""
FINALISTS = 3
"""At most this many configs go on to the look's own seeds."""
CLEARLY_BEHIND = 3.0
"""A config leaves the race when it trails the leader by this many standard errors of their differences."""
SEEDS_TO_BOUND = 4
"""Fewer tuning seeds than this give too rough a standard error to call off a race."""


class Race:
    """Successive halving among one arm's configs, which goes on from one look to the next."""

    def __init__(self, search: Search, plan: Plan) -> None:
        self._search = search
        self._plan = plan
        self._field: list[Tried] | None = None
        """The configs that are still in the race, the leader first."""
        self._seeds = len(search.seeds)
        self._most_gain = math.inf
        """The most by which any config can plausibly beat the arm's first choice."""

    def finalists(self, seeds: int, slack: float) -> Asking[list[Config]]:
        """Return the best config on the first `seeds` tuning seeds, and any that is too close to call.

        `slack` is how much better the arm could be without mattering. If no config can be that much better
        than its first choice, there is no race.
        """
        search = self._search
        if self._field is None:
            nearby = yield from search_nearby(search, _knobs(search.space, self._plan))
            self._field = self._contenders([*search.tried.values(), *nearby])
            self._most_gain = max((_most_gain(self._pairs(search.best, t)) for t in self._field), default=0.0)
        if self._most_gain < slack:
            return [search.best.config]
        while self._seeds < seeds and len(self._field) > 1:
            entrants = [tried.config for tried in self._field[: _places(self._seeds)]]
            self._seeds = min(2 * self._seeds, seeds)
            self._field = self._contenders((yield from search.score(entrants, self._seeds)))
        return [tried.config for tried in self._field[:FINALISTS]] or [search.best.config]

    def _contenders(self, scored: Iterable[Tried]) -> list[Tried]:
        """Return the configs that may yet be the best, the leader first."""
        # A knob that does nothing gives configs with the same scores, and one of those is enough.
        distinct: dict[object, Tried] = {}
        for tried in sorted((tried for tried in scored if not tried.error), key=lambda tried: tried.rank):
            distinct.setdefault(tried.metrics if self._seeds > 1 else canonical(tried.config), tried)
        if not (field := list(distinct.values())):
            return []
        # As in the test itself, a diverged seed loses one pair, and does not put a config out.
        first = field[0]
        field.sort(key=lambda tried: -self._pairs(first, tried).gain)
        return [tried for tried in field if not _clearly_behind(self._pairs(field[0], tried))]

    def _pairs(self, leader: Tried, other: Tried) -> Pairs:
        return Pairs(leader.metrics, other.metrics, self._plan.lower_is_better)


def most_race_runs(space: Space, plan: Plan, tuning_seeds: int, seeds: int) -> int:
    """Return the most runs that the race of an arm with this space can add, up to a look at `seeds`."""
    stages = (_places(max(tuning_seeds, math.ceil(seed / 2))) for seed in range(tuning_seeds + 1, seeds + 1))
    return most_nearby(_knobs(space, plan)) * tuning_seeds + sum(stages)


def _knobs(space: Space, plan: Plan) -> Space:
    """Return an arm's own knobs and those that it inherited, whose best values may not be the baseline's."""
    return {**{knob: plan.baseline[knob] for knob in plan.inherited}, **space}


def _places(seeds: int) -> int:
    return max(FEWEST_PLACES, RUNS_A_STAGE // seeds)


def _most_gain(pairs: Pairs) -> float:
    if pairs.n < SEEDS_TO_BOUND or not pairs.in_units:
        return math.inf
    return pairs.gain + CLEARLY_BEHIND * pairs.sd / math.sqrt(pairs.n)


def _clearly_behind(pairs: Pairs) -> bool:
    # Scores that blew up are so spread that no number of seeds puts their mean three standard errors behind.
    if pairs.n >= SEEDS_TO_BOUND and pairs.finite.all():
        least_loss = float((-pairs.sign * pairs.d).min())
        if least_loss > CLEARLY_BEHIND * statistics.stdev(pairs.baseline.tolist()):
            return True
    # One seed has no standard error, and a comparison with NaN is false.
    return -pairs.gain > CLEARLY_BEHIND * pairs.sd / math.sqrt(pairs.n)
