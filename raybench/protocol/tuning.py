"""Tuning both arms, so that the baseline has had every chance that the idea had."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from raybench.plugins.space import Axis, Config, canonical, distinct
from raybench.protocol import grids
from raybench.protocol.design import Design
from raybench.protocol.edges import beyond, can_extend
from raybench.protocol.needs import Asking, Need, Scores
from raybench.protocol.outcome import Role, Tuning
from raybench.protocol.plan import Plan, Space


class Tried(NamedTuple):
    """One config, and how it did on the tuning seeds."""

    config: Config
    rank: tuple[int, float]
    """The number of diverged seeds, and then the mean score, signed so that lower is better."""
    update_norm: float | None
    weight_norm: float | None
    error: str | None = None
    metrics: tuple[float | None, ...] = ()
    """The score on each seed."""

    def order(self) -> tuple[bool, int, int, float]:
        """Return a key that sorts the best config first. One that got more seeds beats those it outlasted."""
        return self.error is not None, self.rank[0], -len(self.metrics), self.rank[1]


class Search:
    """The configs that one arm has tried so far, and the grid from which they came."""

    def __init__(self, role: Role, space: Space, plan: Plan, design: Design, seeds: range) -> None:
        self.role = role
        self.space = dict(space)
        self.design = design
        self.seeds = seeds
        self.tried: dict[str, Tried] = {}
        """The keys are canonical JSON, in which 1, 1.0 and true differ."""
        self.fixed: Config = {}
        """The knobs that have the same value in every config."""
        self.sampled_from: int | None = None
        self._sign = 1.0 if plan.lower_is_better else -1.0
        self._extensions = 0

    @property
    def best(self) -> Tried:
        return min(self.tried.values(), key=Tried.order)

    @property
    def rates(self) -> set[float]:
        return rates_in(tried.config for tried in self.tried.values())

    def room(self, budget: int | None) -> float:
        """Return how many more configs the budget allows."""
        return math.inf if budget is None else budget - len(self.tried)

    def score(self, configs: Iterable[Config], seeds: int | None = None) -> Asking[list[Tried]]:
        """Score configs without entering them in the search. `seeds` asks for more than the usual number."""
        on = range(self.seeds.start, self.seeds.start + (seeds or len(self.seeds)))
        configs = list(configs)
        needs = [Need(self.role, "tune", {**config, **self.design.tune_at}, on) for config in configs]
        answers = (yield needs) if needs else []
        return [self._tried(config, scores) for config, scores in zip(configs, answers, strict=True)]

    def enter(self, configs: Iterable[Config]) -> Asking[None]:
        """Score the configs that are new, and add them to those from which the best is chosen."""
        whole = ({**self.fixed, **config} for config in configs)
        new = {key: config for config in whole if (key := canonical(config)) not in self.tried}
        self.tried.update(zip(new, (yield from self.score(new.values())), strict=True))

    def edges(self) -> dict[str, Any]:
        """Return the next value of each knob whose best is at an edge, and beats its other values."""
        best = self.best
        if best.rank[0] == len(best.metrics) and "lr" in self.space:
            # Everything diverged, which says only that the rates are too large.
            lower = beyond("lr", self.space["lr"], min(self.rates))
            return {} if lower is None else {"lr": lower}
        tied = [tried.config for tried in self.tried.values() if tried.rank == best.rank]
        return {
            knob: value
            for knob, axis in self.space.items()
            if all(config[knob] == best.config[knob] for config in tied)
            and (value := beyond(knob, axis, best.config[knob])) is not None
        }

    def extend(self, budget: int | None, *, whole_grid: bool, rival: "Search | None" = None) -> Asking[None]:
        """Try the values beyond the edges. A new rate is tried only if the `rival` can afford it too."""
        while self._extensions < self.design.rules.extensions:
            steps = self.edges()
            if rival and len(self.rates - rival.rates) >= rival.room(self.design.budget):
                steps = {knob: value for knob, value in steps.items() if knob != "lr" or value in rival.rates}
            steps = dict(islice(steps.items(), max(0, int(min(len(steps), self.room(budget))))))
            if not steps:
                return
            self._extensions += 1
            best = self.best.config
            for knob, value in steps.items():
                self.widen(knob, [value])
            size = grids.grid_size(self.space)
            whole_grid &= not grids.ranges_in(self.space) and size - len(self.tried) <= self.room(budget)
            cells = grids.first_configs(self.space, size) if whole_grid else []
            yield from self.enter(cells or [{**best, knob: value} for knob, value in steps.items()])

    def widen(self, knob: str, values: Iterable[Any]) -> None:
        """Add values to the grid of a knob. A range stays as it is."""
        axis = self.space[knob]
        if axis.scale == "grid":
            self.space[knob] = replace(axis, values=distinct([*axis.values, *values]))

    def result(self) -> Tuning:
        configs = tuple(tried.config for tried in self.tried.values())
        errors = {position: tried.error for position, tried in enumerate(self.tried.values()) if tried.error}
        scores = tuple(tried.metrics for tried in self.tried.values())
        seeds = tuple(len(self.seeds if tried.error else tried.metrics) for tried in self.tried.values())
        return Tuning(
            configs, self.best.config, tuple(self.edges()), self.sampled_from, errors, scores, seeds
        )

    def _tried(self, config: Config, scores: Scores) -> Tried:
        if scores.error:
            # It ranks below even a config that diverged on every seed.
            return Tried(config, (len(scores.metrics) + 1, math.inf), None, None, scores.error)
        finite = [metric for metric in scores.metrics if metric is not None and math.isfinite(metric)]
        mean = self._sign * sum(finite) / len(finite) if finite else math.inf
        failed = len(scores.metrics) - len(finite)
        norms = _mean_norm(scores.update_norms), _mean_norm(scores.weight_norms)
        return Tried(config, (failed, mean), *norms, metrics=tuple(scores.metrics))


def _mean_norm(norms: Iterable[float | None]) -> float | None:
    """Average over the seeds that finished, so that one diverged seed does not block a cross-check."""
    known = [norm for norm in norms if norm]
    return sum(known) / len(known) if known else None


def tune(
    plan: Plan,
    design: Design,
    replication: int | None = None,
    climb: Callable[[Search, Config], Asking[None]] | None = None,
) -> Asking[tuple[Search, Search]]:
    """Tune the baseline and then the idea, and return both searches.

    The baseline then tries the idea's rates, and more configs near its best until it has tried as many.
    `climb` searches the idea's grid from the baseline's best config, in place of trying all of it.
    """
    seeds = design.tuning_seeds(replication)
    baseline = Search("baseline", plan.baseline, plan, design, seeds)
    idea = Search("idea", plan.idea, plan, design, seeds)
    idea_configs = opening_configs(plan.idea, design, design.budget)
    budget = _baseline_budget(plan, design, rates_in(idea_configs))
    yield from _open(baseline, opening_configs(plan.baseline, design, budget), budget)
    idea.fixed = {knob: baseline.best.config[knob] for knob in plan.inherited}
    if climb:
        yield from climb(idea, baseline.best.config)
    else:
        yield from _open(idea, idea_configs, design.budget, baseline if plan.descends else None)
    if not design.rules.evens_tuning:
        return baseline, idea

    if plan.descends and (unmatched := sorted(idea.rates - baseline.rates)):
        baseline.widen("lr", unmatched)
        best = baseline.best.config
        yield from baseline.enter({**best, "lr": rate} for rate in unmatched)
        yield from baseline.extend(design.budget, whole_grid=False)
    yield from try_as_many(baseline, idea)
    return baseline, idea


def try_as_many(baseline: Search, idea: Search) -> Asking[None]:
    """Give the baseline more configs near its best, until it has tried as many as the idea."""
    if (short := len(idea.tried) - len(baseline.tried)) > 0:
        nearby = grids.sample(grids.around(baseline.space, baseline.best.config), len(idea.tried))
        yield from baseline.enter(islice((c for c in nearby if canonical(c) not in baseline.tried), short))


def opening_configs(space: Space, design: Design, budget: int | None) -> list[Config]:
    """Return the configs that a search starts with. A sample leaves some of the budget for the edges."""
    if budget is None:
        return grids.first_configs(space, grids.natural_size(space))
    if not grids.ranges_in(space) and grids.grid_size(space) <= budget:
        return grids.first_configs(space, budget)
    extends = any(can_extend(knob, axis) for knob, axis in space.items())
    kept = min(design.rules.extensions, budget // 4) if extends else 0
    return grids.first_configs(space, budget - kept)


def most_configs(space: Space, design: Design) -> int:
    """Return the largest number of configs to which a search can grow by itself."""
    steps = design.rules.extensions
    extendable = [knob for knob, axis in space.items() if can_extend(knob, axis)]
    if grids.ranges_in(space):
        return design.budget or grids.natural_size(space) + steps * len(extendable)
    widest = {knob: Axis("grid", (*space[knob].values, *[None] * steps)) for knob in extendable}
    size = grids.grid_size({**space, **widest})
    return min(size, design.budget or size)


def rates_in(configs: Iterable[Config]) -> set[float]:
    return {config["lr"] for config in configs if "lr" in config}


def _open(
    search: Search, configs: list[Config], budget: int | None, rival: Search | None = None
) -> Asking[None]:
    size = grids.grid_size(search.space)
    if len(configs) < size:
        search.sampled_from = size
    yield from search.enter(configs)
    yield from search.extend(budget, whole_grid=search.sampled_from is None, rival=rival)


def _baseline_budget(plan: Plan, design: Design, idea_rates: set[float]) -> int | None:
    """Return the baseline's budget for its own grid: what the idea's rates leave, but at least half."""
    if design.budget is None or not design.rules.evens_tuning or not plan.descends:
        return design.budget
    half = math.ceil(design.budget / 2)
    budget = design.budget
    while budget > half:
        spare = design.budget - len(idea_rates - rates_in(opening_configs(plan.baseline, design, budget)))
        if spare >= budget:
            break
        budget = max(spare, half)
    return budget
