"""The lean protocol's tuning, which spends as few runs as it can.

Each config gets one seed, and only the leaders get more. A search goes outward from a first guess, which for
the idea is the baseline's best config, so that a search that is cut short has tried the likeliest configs.
"""

import math
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

from raybench.plugins.space import Axis, Config, canonical, is_number, on_one_scale
from raybench.protocol import grids
from raybench.protocol.design import Design
from raybench.protocol.needs import Asking
from raybench.protocol.outcome import Role
from raybench.protocol.plan import Plan, Space
from raybench.protocol.tuning import Search, Tried, opening_configs, try_as_many

FEWEST_PLACES = 2
CONFIGS_FOR_A_PLACE = 4
"""One in this many configs gets a second seed. Each later stage doubles the seeds and halves the places."""


def tune_by_racing(plan: Plan, design: Design) -> Asking[tuple[Search, Search]]:
    """Tune the baseline and then the idea, and return both searches.

    The baseline then tries the idea's choice of the knobs that they share, and as many configs in all.
    """
    baseline = new_search("baseline", plan.baseline, plan, design, needs_scores=tries_other_rates(plan))
    yield from explore(baseline, {}, grids.natural_size(plan.baseline))
    guess = min({**baseline.tried, **(yield from _race(baseline))}.values(), key=Tried.order).config

    idea = new_search("idea", plan.idea, plan, design)
    idea.fixed = {knob: guess[knob] for knob in plan.inherited}
    yield from tune_arm(idea, guess, len(baseline.tried))

    if baseline.seeds:
        shared = {
            knob: value
            for knob, value in idea.best.config.items()
            if knob in baseline.space
            and (plan.idea.get(knob) == plan.baseline[knob] or (knob == "lr" and plan.descends))
        }
        for knob, value in shared.items():
            baseline.widen(knob, [value])
        yield from baseline.enter([{**guess, **shared}])
        yield from baseline.extend(design.budget, whole_grid=False)
        yield from try_as_many(baseline, idea)
        baseline.tried.update((yield from _race(baseline)))
    return baseline, idea


def tries_other_rates(plan: Plan) -> bool:
    """Return whether the idea may choose a rate that is not in the baseline's grid."""
    return plan.descends and plan.idea.get("lr") != plan.baseline.get("lr")


def new_search(role: Role, space: Space, plan: Plan, design: Design, *, needs_scores: bool = False) -> Search:
    """Return a search on one seed, or on none if the space holds one config."""
    seeds = design.tuning_seeds()[: int(needs_scores or grids.natural_size(space) > 1)]
    return Search(role, space, plan, design, seeds)


def tune_arm(search: Search, guess: Config, fewest: int = 1) -> Asking[None]:
    """Search outward from `guess` through at least `fewest` configs, and race the leaders on more seeds."""
    yield from explore(search, guess, fewest)
    search.tried.update((yield from _race(search)))


def race_runs(configs: int, seeds: int) -> int:
    """Return how many runs the race of this many configs adds to their first seed's."""
    return sum(places * (after - before) for places, before, after in _stages(configs, seeds))


def explore(search: Search, guess: Config, fewest: int = 1) -> Asking[None]:
    """Move from `guess` to the best neighbouring config until none is better, and try at least `fewest`."""
    space, budget = search.space, search.design.budget
    size = grids.natural_size(space)
    fewest = min(fewest, size, budget or size)
    if grids.ranges_in(space):
        first, *others = opening_configs(space, search.design, budget)
        known = {knob: _nearest(axis, guess[knob]) for knob, axis in space.items() if knob in guess}
        yield from search.enter([{**first, **known}, *others])
    elif fewest == size:
        # In a tie the first config wins, so an idea keeps the baseline's choice unless another does better.
        yield from search.enter([_start(space, guess), *grids.first_configs(space, size)])
    else:
        yield from search.enter([_start(space, guess)])
        while configs := _next_configs(search, fewest):
            yield from search.enter(configs)
    if len(search.tried) < grids.grid_size(space):
        search.sampled_from = grids.grid_size(space)
    yield from search.extend(budget, whole_grid=False)


def _next_configs(search: Search, fewest: int) -> list[Config]:
    """Return the untried neighbours of the best config that has any, or nothing if the search is over."""
    ranked = sorted(search.tried.values(), key=Tried.order)
    for tried in ranked:
        if new := [c for c in _neighbours(search.space, tried.config) if canonical(c) not in search.tried]:
            climbing = tried is ranked[0] or math.isinf(ranked[0].rank[1])
            wanted = len(new) if climbing else fewest - len(ranked)
            return new[: max(0, int(min(wanted, search.room(search.design.budget))))]
    return []


def _neighbours(space: Space, config: Config) -> list[Config]:
    """Return the configs one step away, taking the knobs in turn. The rate has the best guess, so is last."""
    moves = [
        [{**config, knob: value} for value in _adjacent(space[knob], config[knob])]
        for knob in sorted(space, key="lr".__eq__)
    ]
    return list(filter(None, chain.from_iterable(zip_longest(*moves))))


def _adjacent(axis: Axis, value: Any) -> list[Any]:
    if not on_one_scale(axis.values):
        return list(axis.values)
    below, above = [v for v in axis.values if v < value], [v for v in axis.values if v > value]
    return [*sorted(below)[-1:], *sorted(above)[:1]]


def _start(space: Space, guess: Config) -> Config:
    return {
        knob: _nearest(axis, guess[knob]) if knob in guess else _middle(axis) for knob, axis in space.items()
    }


def _middle(axis: Axis) -> Any:
    return sorted(axis.values)[len(axis.values) // 2] if on_one_scale(axis.values) else axis.values[0]


def _nearest(axis: Axis, value: Any) -> Any:
    if axis.scale != "grid":
        assert axis.low is not None and axis.high is not None
        inside = min(max(value, axis.low), axis.high) if is_number(value) else axis.low
        return round(inside) if axis.scale == "integer" else float(inside)
    if is_number(value) and on_one_scale(axis.values):
        return min(axis.values, key=lambda own: abs(own - value) / (abs(own) + abs(value) or 1))
    return next((own for own in axis.values if own == value), axis.values[0])


def _race(search: Search) -> Asking[dict[str, Tried]]:
    """Score the leaders on more seeds, by successive halving, and return their longer records."""
    field = [t for t in sorted(search.tried.values(), key=Tried.order) if not t.error and not t.rank[0]]
    raced: dict[str, Tried] = {}
    for places, _, seeds in _stages(len(field) if search.seeds else 0, search.design.tune_seeds):
        field = sorted((yield from search.score([t.config for t in field[:places]], seeds)), key=Tried.order)
        raced |= {canonical(tried.config): tried for tried in field}
    return raced


def _stages(configs: int, seeds: int) -> Iterator[tuple[int, int, int]]:
    """Yield each stage's number of places, and its number of seeds before and after."""
    places, done = math.ceil(configs / CONFIGS_FOR_A_PLACE), 1
    while configs > 1 and done < seeds:
        yield max(places, FEWEST_PLACES), done, min(2 * done, seeds)
        places, done = math.ceil(places / 2), 2 * done
