"""Builds the charts of both arms' tuning scores against each knob."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from raybench.analysis.document import ArmReport, TunedConfig
from raybench.plugins.space import RATES, canonical, distinct, is_number, is_whole_float, on_one_scale
from raybench.protocol.outcome import ROLES, Role
from raybench.report import scales
from raybench.report.drawing import Chart, Label, Line, Marker
from raybench.report.entries import Entry
from raybench.report.scales import number_text

BACKGROUND_TRIALS = 60


def value_text(value: Any) -> str:
    """Format one value of a knob."""
    if is_number(value):
        return number_text(value)
    return value if isinstance(value, str) else json.dumps(value)


def _knob_text(knob: str, value: Any) -> str:
    return repr(value) if is_whole_float(value) and knob not in RATES else value_text(value)


def config_text(config: dict[str, Any] | None) -> str:
    """Format a config for the page, with the learning rate and the weight decay first."""
    knobs = sorted(config or {}, key=lambda knob: (knob not in ("lr", "weight_decay"), knob))
    return ", ".join(f"{knob} = {_knob_text(knob, config[knob])}" for knob in knobs) if config else ""


def tuning_charts(entry: Entry) -> Iterator[Chart]:
    """Yield a chart for each knob that either arm searched."""
    knobs = dict.fromkeys(
        knob for role in ROLES[::-1] for trial in entry.report.arm(role).sweep for knob in trial.cfg
    )
    for knob in sorted(knobs, key=lambda knob: (knob != "lr", knob == "weight_decay")):
        profiles = {role: _profile(entry, role, knob) for role in ROLES}
        if any(len(profile) > 1 for profile in profiles.values()):
            yield _chart(entry, knob, profiles)


def _order(knob: str, value: Any) -> tuple[bool, float, str]:
    return not is_number(value), value if is_number(value) else 0, _knob_text(knob, value)


def _profile(entry: Entry, role: Role, knob: str) -> list[TunedConfig]:
    """Return the best config at each of the knob's values, ranked as tuning ranks them."""
    sign = 1 if entry.row["lower_is_better"] else -1
    trials = [trial for trial in entry.report.arm(role).sweep if knob in trial.cfg]
    trials.sort(key=lambda t: (t.mean is None, t.failures or 0, sign * (t.mean or 0)))
    best = {_order(knob, trial.cfg[knob]): trial for trial in reversed(trials)}
    return [best[key] for key in sorted(best)]


def _knob_axis(knob: str, values: list[Any]) -> tuple[scales.Scale, Callable[[Any], float]]:
    """Return the knob's axis, and a function that turns a value into a coordinate on it."""
    if on_one_scale(distinct(values)):
        sizes = sorted({abs(value) for value in values if value})
        # A grid such as 0, 0.0001, 0.01 fits neither a linear nor a logarithmic axis.
        if min(values) > 0 or not sizes or sizes[-1] < 20 * sizes[0]:
            return scales.fitting(knob, values, log_beyond=8), float
    keys = sorted({_order(knob, value) for value in values})
    # A number cut short would read as another number.
    longest = max(9, 48 // len(keys))
    names = [text if is_text or len(text) < 8 else number_text(number, 2) for is_text, number, text in keys]
    return scales.categories(knob, names, most=6, longest=longest), lambda v: keys.index(_order(knob, v))


def _score_axis(entry: Entry, profiles: dict[Role, list[TunedConfig]]) -> scales.Scale:
    """Fit the axis to the better scores, so that one hopeless config does not flatten the rest."""
    sign = 1 if entry.row["lower_is_better"] else -1
    shown = ([*profile, _chosen(entry.report.arm(role))] for role, profile in profiles.items())
    arms = [[sign * t.mean for t in trials if t and t.mean is not None] for trials in shown]
    costs = sorted(cost for arm in arms for cost in arm)
    if costs:
        reach = max(5 * (costs[len(costs) // 2] - costs[0]), 2 * abs(costs[0]))
        limit = max(min(arm) for arm in arms if arm) + reach
        costs = [cost for cost in costs if cost <= limit]
    split = "test" if entry.report.tuned_on == "test" else "validation"
    return scales.fitting(f"{split} {entry.metric}", [sign * cost for cost in costs])


def _chart(entry: Entry, knob: str, profiles: dict[Role, list[TunedConfig]]) -> Chart:
    x, place = _knob_axis(knob, [trial.cfg[knob] for profile in profiles.values() for trial in profile])
    chart = Chart(f"tuning-{knob}", f"By {knob}", x, _score_axis(entry, profiles))
    at_edges = []
    for role, profile in profiles.items():
        arm = entry.report.arm(role)
        if not profile:
            _level(chart, entry, role)
            continue
        chart.legend.append((role, entry.arm_name(role)))
        for trial in arm.sweep[:BACKGROUND_TRIALS]:
            if knob in trial.cfg and trial.mean is not None and 0 <= chart.y.position(trial.mean) <= 1:
                chart.dot(place(trial.cfg[knob]), trial.mean, role, "faint")
        points = [chart.point(place(t.cfg[knob]), t.mean) for t in profile if t.mean is not None]
        chart.marks.append(Line(points, role))
        for trial in profile:
            value, tip = place(trial.cfg[knob]), config_text(trial.cfg)
            if trial.mean is None:
                tip += ": diverged" if trial.error is None else ": lost to an error"
                chart.marks.append(Marker((x.position(value), entry.worst_border), role, "cross", tip))
            elif trial.failures:
                chart.dot(value, trial.mean, role, "cross", f"{tip}: {trial.failures} diverged")
            else:
                is_end = len(profile) > 1 and trial in (profile[0], profile[-1])
                chart.dot(
                    value, trial.mean, role, "end" if is_end else "dot", f"{tip}: {number_text(trial.mean)}"
                )
        if (chosen := _chosen(arm)) and chosen.mean is not None and knob in chosen.cfg:
            at = chart.point(place(chosen.cfg[knob]), chosen.mean)
            chart.marks.append(Marker(at, "warn" if knob in arm.edges else role, "ring"))
            if knob in arm.edges:
                at_edges.append((role, at))
    for (role, at), height in zip(at_edges, (0.62, 0.5), strict=False):
        chart.marks.insert(0, Line([(at[0], 0), (at[0], 1)], "warn", "dashed"))
        chart.marks.append(Label((at[0], height), "warn", f" {role}'s best is at its edge "))
    return chart


def _chosen(arm: ArmReport) -> TunedConfig | None:
    return next((t for t in arm.sweep if canonical(t.cfg) == canonical(arm.best_cfg or {})), None)


def _level(chart: Chart, entry: Entry, role: Role) -> None:
    """Draw an arm that lacks the knob as a horizontal line at its best score."""
    if (chosen := _chosen(entry.report.arm(role))) and chosen.mean is not None:
        chart.level(chosen.mean, role, "dashed")
        chart.legend.append((role, f"{entry.arm_name(role)}'s best"))
