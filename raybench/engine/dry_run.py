"""Describes what a sweep would train, and for how long, without training anything."""

from typing import Any

import polars as pl

from raybench.engine.budget import Budget
from raybench.engine.fitting import fit_tuning
from raybench.engine.forecast import Forecast, Walk
from raybench.engine.replication import last_number
from raybench.engine.run_times import HOUR
from raybench.engine.store import Store
from raybench.inputs.comparisons import Planned, PlannedComparison, warnings_about
from raybench.inputs.options import Options
from raybench.lake import Lake
from raybench.plugins.space import Axis
from raybench.protocol.ablation import ablation_design, ablation_runs
from raybench.protocol.bounds import most_runs, most_shared_runs
from raybench.protocol.comparison import Platform
from raybench.protocol.design import Design
from raybench.protocol.follow_ups import follow_up_runs
from raybench.protocol.ladder import trend_looks
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.speedup import speedup_runs, speedup_seeds
from raybench.protocol.tuning import opening_configs


def dry_run(planned: Planned, options: Options, lake: Lake, platform: Platform) -> dict[str, Any]:
    """Return the arms, the grids and the least and most runs to train, as `--dry-run --json` prints them."""
    store = Store(lake, "", planned)
    forecast, budget = Forecast(planned, options, store, platform), Budget(planned, options, store)
    is_fitted = not budget.applies or fit_tuning(planned, forecast, budget)
    design = budget.design if is_fitted else budget.asked
    walk = forecast.walk(design)
    unfinished = {index for index, _, _ in walk.missing}
    least = len(set().union(*walk.missing.values()))
    # The walk reaches an ablation only if the lake decides its verdict.
    reached = {index for index, arm, _ in (*walk.cached, *walk.missing) if arm not in ROLES}
    least += sum(ablation_runs(forecast.plans[index], design)[0] for index in unfinished - reached)
    follow_ups = _least_follow_up_runs(forecast, walk, design, unfinished)
    least += follow_ups
    most = max(least, _most_runs(forecast, walk, design, unfinished))
    if budget.max_runs:
        least, most = (min(runs, max(0, budget.max_runs - budget.spent.runs)) for runs in (least, most))
    looks = next(map(forecast.looks, forecast.plans), design.looks())
    return {
        "lake": lake.location,
        "protocol": design.protocol,
        "looks": [look.seeds for look in looks],
        "baseline_looks": [look.sizes[0] for look in looks],
        "tuning_seeds": design.tune_seeds,
        "ablation_seeds": ablation_design(design).seeds if options.ablate else None,
        "comparisons": [
            {
                "track": pairing.track.name,
                **{role: _arm(pairing, role, design) for role in ROLES},
                "inherited": list(pairing.plan.inherited),
                "parts": [part.name for part in pairing.plan.parts],
                "looks": [look.seeds for look in forecast.looks(index)],
                "decided": index in forecast.comparisons and index not in unfinished,
            }
            for index, pairing in enumerate(planned)
            if isinstance(pairing, PlannedComparison)
        ],
        "runs": {"cached": len(set().union(*walk.cached.values())), "least": least, "most": most},
        "hours": _hours(forecast, walk, budget, follow_ups, most),
        "budget": budget.report(planned).as_json() if budget.applies and is_fitted else None,
        "warnings": [
            *warnings_about(planned, design, last_number(lake, planned, budget.asked)),
            *["Tuning will be fitted to --max-hours once the first run has been timed."] * (not is_fitted),
            *(
                f"{entry.idea.name} cannot be imported: {entry.idea.failure.message}"
                for entry in planned
                if not isinstance(entry, PlannedComparison)
            ),
        ],
    }


def _least_follow_up_runs(forecast: Forecast, walk: Walk, design: Design, unfinished: set[int]) -> int:
    """Count the runs with which speed-ups and trends start, for the arms that the lake knows nothing of."""
    runs = {}
    for index in unfinished:
        plan, comparison = forecast.plans[index], forecast.comparisons[index]
        # The baseline also trains at one other length at least.
        for role, lengths in zip(ROLES, (2, 1), strict=True):
            if not walk.cached.get((index, role, "confirm")):
                first_look = len(walk.missing.get((index, role, "confirm"), ()))
                trend = max(0, trend_looks(design)[0] - first_look) if plan.rung else 0
                speedup = lengths * len(speedup_seeds(design)) if plan.length and not design.wins_only else 0
                runs[comparison.track.name, comparison.arm(role).name] = trend + speedup
    return sum(runs.values())


def _most_runs(forecast: Forecast, walk: Walk, design: Design, unfinished: set[int]) -> int:
    most, shared = 0, {}
    for index in unfinished:
        plan, replication = forecast.plans[index], forecast.replications.get(index)
        cached = sum(len(walk.cached.get((index, "idea", phase), ())) for phase in ("tune", "confirm"))
        most += max(0, most_runs(plan, design, replication, forecast.banks[index]) - cached)
        most += follow_up_runs(plan, design)
        # A replication tunes on seeds of its own, so it shares no run of the baseline.
        shared[forecast.comparisons[index].track.name, replication] = most_shared_runs(plan, design)
    return most + sum(shared.values())


def _hours(
    forecast: Forecast, walk: Walk, budget: Budget, follow_ups: int, runs_at_most: int
) -> dict[str, float] | None:
    """Return the device hours of a run and of the least and most runs, or None if no run has been timed."""
    whole = forecast.store.lake.scan("runs").filter(
        pl.col("track_id").is_in([comparison.track.id for comparison in forecast.comparisons.values()]),
        status="ok",
        phase="confirm",
    )
    typical = whole.group_by("track_id").agg(pl.median("seconds") * forecast.times.devices / HOUR)
    on_track = dict(typical.collect().iter_rows())
    hours: dict[str, float] = {}
    longest = 0.0
    for (index, role, phase), run_ids in walk.missing.items():
        comparison = forecast.comparisons[index]
        each = forecast.times.of(comparison, role, phase) or on_track.get(comparison.track.id)
        if each is None:
            return None
        hours |= dict.fromkeys(run_ids, each)
        longest = max(longest, each, forecast.times.of(comparison, role, "confirm") or 0.0)
    left = max(0.0, budget.max_hours - budget.spent.hours) if budget.max_hours else float("inf")
    # A speed-up's runs are longer than the usual one.
    runs_at_most += sum(
        speedup_runs(plan, budget.asked, length, by_length=True) - speedup_runs(plan, budget.asked, length)
        for index in {index for index, _, _ in walk.missing}
        if (length := (plan := forecast.plans[index]).length)
    )
    most = min(runs_at_most * longest, left)
    least = sum(hours.values()) + follow_ups * min(hours.values(), default=0.0)
    return {"run": longest, "least": min(least, most), "most": most}


def _arm(pairing: PlannedComparison, role: Role, design: Design) -> dict[str, Any]:
    space = getattr(pairing.plan, role)
    return {
        "name": getattr(pairing, role).name,
        "grid": {knob: list(axis.values) if axis.values else _range(axis) for knob, axis in space.items()},
        "configs": len(opening_configs(space, design, design.budget)),
    }


def _range(axis: Axis) -> dict[str, Any]:
    return {"scale": axis.scale, "low": axis.low, "high": axis.high}
