"""Fits a sweep's tuning to its budget, so that enough is left for the looks. Those never depend on it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from raybench.analysis.sentences import counted, number
from raybench.engine.budget import Budget, Cost, largest_search
from raybench.engine.forecast import Forecast, Walk
from raybench.errors import InputError
from raybench.inputs.comparisons import Planned
from raybench.protocol.bounds import most_shared_runs, most_tuning_runs
from raybench.protocol.design import ALPHA, Design, confirmation_seeds
from raybench.protocol.outcome import ROLES
from raybench.protocol.rules import PlannedLook
from raybench.stats.power import smallest_p

FEWEST_CONFIGS = 2
"""An arm with a grid tries at least this many configs, or it would not be tuned at all."""


class Fit(NamedTuple):
    """One way to tune a sweep, and what is still to pay for it."""

    design: Design
    tuning: Cost
    """The most that tuning can take."""
    least: Cost
    """Every comparison's first look, and one's first look that can make a claim."""
    ample: Cost
    """Every comparison's look after that one."""
    is_timed: bool
    """Whether the time of every comparison's next run is known."""


def fit_tuning(planned: Planned, forecast: Forecast, budget: Budget) -> bool:
    """Set the budget's design to the fullest tuning that it affords, and return whether that is final.

    Tuning may take what ample looks leave, or half of what the least do. While hours are limited and some
    track has no timed run, the design is the smallest, whose first run every other needs too.

    Raises:
        InputError: The budget is too small for any verdict.
    """
    forecast.times = budget.times
    if budget.frozen or not forecast.comparisons:
        forecast.walk(budget.design)
        return True
    designs = list(_tunings(budget.asked, largest_search(planned, budget.asked)))
    fits = []
    for design in designs:
        fits.append(fit := _fit(forecast, design))
        if fit.tuning.runs and not _is_timed(fit, budget):
            continue
        # Under --tune-at the time of a whole run is not known yet, so the looks are left half of the hours.
        known = fit.ample.hours or not (budget.max_hours and fit.ample.runs)
        if (known and budget.covers(fit.tuning + fit.ample)) or budget.covers(
            fit.tuning + fit.tuning + fit.least
        ):
            budget.design = design
            return _is_timed(fit, budget)
    cheapest = min(fits[::-1], key=lambda fit: fit.tuning.runs + fit.least.runs)
    if not budget.covers(needed := cheapest.tuning + cheapest.least):
        raise _too_small(budget, needed)
    budget.design = cheapest.design
    return _is_timed(cheapest, budget)


def _is_timed(fit: Fit, budget: Budget) -> bool:
    """Return whether the time of the next runs is known, or does not matter."""
    return fit.is_timed or not budget.max_hours


def _tunings(asked: Design, size: int) -> Iterator[Design]:
    """Yield ever cheaper designs: less room beyond the grids' edges, then fewer seeds, then fewer configs."""
    yield asked
    # Other tuning would be a second try at a replication's level, which is the same for every budget.
    if size == 1 or not asked.tune_seeds or asked.replicate:
        return
    for configs in range(min(size + asked.rules.extensions, asked.budget or size * size), size - 1, -1):
        yield (design := replace(asked, budget=configs))
    while design.tune_seeds > 1:
        yield (design := replace(design, tune_seeds=design.tune_seeds // 2))
    while size > FEWEST_CONFIGS:
        size = max(FEWEST_CONFIGS, size * 4 // 5)
        yield replace(design, budget=size)


def _fit(forecast: Forecast, design: Design) -> Fit:
    walk = forecast.walk(design)
    tuning, shared = Cost(), {}
    for index, comparison in forecast.comparisons.items():
        plan, hours = forecast.plans[index], forecast.times.of(comparison, "idea", "tune")
        if not any(walk.missing.get((index, role, "tune")) for role in ROLES):
            continue
        cached = {role: len(walk.cached.get((index, role, "tune"), ())) for role in ROLES}
        tuning += Cost.of(max(0, most_tuning_runs(plan, design) - cached["idea"]), hours)
        if walk.missing.get((index, "baseline", "tune")):
            runs = max(1, most_shared_runs(plan, design) - cached["baseline"])
            hours = forecast.times.of(comparison, "baseline", "tune")
            shared[comparison.track.id, forecast.replications.get(index)] = Cost.of(runs, hours)

    looks = {index: _first_looks(forecast, index) for index in walk.tuned}
    first, claiming, ample = (
        {index: _lacking(forecast, walk, index, stages[stage]) for index, stages in looks.items()}
        for stage in range(3)
    )
    one = min(claiming.values(), key=len, default={})
    # The walk meets a comparison's tuning before its looks.
    next_runs = {index: (role, phase) for index, role, phase in reversed(walk.missing)}
    is_timed = all(forecast.times.of(forecast.comparisons[index], *run) for index, run in next_runs.items())
    least = _total(one, *first.values())
    return Fit(design, sum(shared.values(), tuning), least, _total(*ample.values()), is_timed)


def _first_looks(forecast: Forecast, index: int) -> tuple[PlannedLook, PlannedLook, PlannedLook]:
    """Return a comparison's first look, the first that can make a claim, and the one after that."""
    looks, rules = forecast.looks(index), forecast.design.rules
    level = ALPHA / rules.alpha_shares(forecast.size, forecast.replications.get(index))
    level *= 2 if forecast.design.claim == "no-worse" else 1
    able = (
        position
        for position, look in enumerate(looks)
        if look.weight and not (rules.paired and smallest_p(look.seeds) > look.weight * level)
    )
    claiming = next(able, len(looks) - 1)
    return looks[0], looks[claiming], looks[min(claiming + 1, len(looks) - 1)]


def _lacking(forecast: Forecast, walk: Walk, index: int, look: PlannedLook) -> dict[str, float | None]:
    """Return the runs of a look that the lake lacks, each with its hours."""
    comparison = forecast.comparisons[index]
    lacking: dict[str, float | None] = {}
    for role, size, tuning in zip(ROLES, look.sizes, walk.tuned[index], strict=True):
        seeds = confirmation_seeds(size, forecast.replications.get(index), forecast.banks[index])
        run_ids = set(comparison.run_ids(role, "confirm", tuning.best, seeds)) - forecast.store.runs.keys()
        lacking |= dict.fromkeys(run_ids, forecast.times.of(comparison, role, "confirm"))
    return lacking


def _total(*lacking: dict[str, float | None]) -> Cost:
    runs = {run_id: hours for some in lacking for run_id, hours in some.items()}
    return Cost(len(runs), sum(filter(None, runs.values())))


def _too_small(budget: Budget, needed: Cost) -> InputError:
    spent, total = budget.spent, budget.spent + needed
    flags = [f"--max-runs {total.runs}"] * (total.runs > (budget.max_runs or math.inf))
    if total.hours > (budget.max_hours or math.inf):
        step = 10.0 ** (math.floor(math.log10(total.hours)) - 1)
        flags.append(f"--max-hours {(total.hours // step + 1) * step:g}")
    cause = f"The budget is too small for any verdict, which takes {counted(needed.runs, 'run')}"
    cause += f" and about {number(needed.hours, digits=2)} device hours" if needed.hours else ""
    cause += f" beyond the {counted(spent.runs, 'run')} already started." if spent.runs else "."
    lean = " --protocol lean takes fewer runs." * (budget.asked.protocol == "default")
    return InputError(cause, f"Give at least {' and '.join(flags)}.{lean}")
