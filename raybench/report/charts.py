"""Builds the charts of one verdict's pairs, learning curves and signature, and the forest plot of many."""

from collections.abc import Iterator, Sequence
from typing import Any

from raybench.protocol.outcome import ROLES
from raybench.report import scales
from raybench.report.breakdowns import verdict_panels
from raybench.report.drawing import Area, Chart, Ink, Label, Line, Marker
from raybench.report.entries import Curve, Entry
from raybench.report.panels import VERDICT_INKS
from raybench.report.scales import number_text
from raybench.report.scaling import speedup_charts
from raybench.report.tuning import tuning_charts

INTERVALS = ("ci_adjusted", "ci95")
LOGGED_CURVES_SHOWN = 4


def charts_of(entry: Entry) -> list[Chart]:
    """Return every chart of one verdict, in the order of the page."""
    parts = (chart for panel in verdict_panels(entry.document) for chart in panel.charts)
    tested = [*speedup_charts(entry.document), *parts, *pair_charts(entry)]
    return [*tested, *tuning_charts(entry), *learning_charts(entry), *signature_charts(entry)]


def pair_charts(entry: Entry) -> Iterator[Chart]:
    """Yield the chart of both arms' scores and, if they are paired, that of their differences."""
    if any(score is not None for role in ROLES for score in entry.report.scores(role).per_seed):
        yield _scores(entry)
    if any(delta is not None for delta in entry.comparison.per_seed_diffs):
        yield _differences(entry)


def _outcome_ink(entry: Entry, delta: float | None) -> Ink:
    if not delta:
        return "plain"
    return "good" if (delta < 0) == bool(entry.row["lower_is_better"]) else "bad"


def _scores(entry: Entry) -> Chart:
    arms = [entry.report.scores(role) for role in ROLES]
    finite = [score for arm in arms for score in arm.per_seed if score is not None]
    x = scales.categories("", [entry.arm_name(role) for role in ROLES], longest=24)
    title = "Scores" if entry.comparison.unpaired else "Paired scores"
    chart = Chart("pairs", title, x, scales.fitting(f"test {entry.metric}", finite))
    if not entry.comparison.unpaired:
        chart.legend = [("good", "idea better"), ("bad", "idea worse")]
        for baseline, idea in zip(*(arm.per_seed for arm in arms), strict=False):
            if baseline is not None and idea is not None:
                ends = [chart.point(0, baseline), chart.point(1, idea)]
                chart.marks.append(Line(ends, _outcome_ink(entry, idea - baseline), "thin"))
    for side, (role, arm) in enumerate(zip(ROLES, arms, strict=True)):
        for seed, score in zip(entry.report.seeds_of(role), arm.per_seed, strict=True):
            if score is not None:
                chart.dot(side, score, role, tip=f"seed {seed}: {number_text(score, 6)}")
        if entry.comparison.unpaired and arm.mean is not None:
            centre, height = chart.point(side, arm.mean)
            chart.marks.append(Line([(centre - 0.08, height), (centre + 0.08, height)], role))
        if failed := arm.per_seed.count(None):
            chart.marks.append(Marker((x.position(side), entry.worst_border), "bad", "cross"))
            chart.marks.append(Label((side, entry.worst_border), "bad", f" {failed} diverged"))
    return chart


def _differences(entry: Entry) -> Chart:
    comparison = entry.comparison
    deltas, interval = comparison.per_seed_diffs, comparison.ci95
    y = scales.linear("idea − baseline", [value for value in (0, *deltas, *interval) if value is not None])
    x = scales.categories("seed", [str(seed) for seed in entry.seeds], most=8)
    chart = Chart("differences", "Paired differences", x, y, legend=[("idea", "mean and 95% interval")])
    if interval != [None, None]:
        chart.band(interval[0], interval[1], "idea")
    chart.level(0, "plain")
    if comparison.delta_mean is not None:
        chart.level(comparison.delta_mean, "idea", "solid")
    pairs = zip(*(entry.report.scores(role).per_seed for role in ROLES), strict=False)
    for index, (seed, delta, pair) in enumerate(zip(entry.seeds, deltas, pairs, strict=False)):
        if delta is not None:
            tip = f"seed {seed}: {number_text(delta)}" + (", a run diverged" if None in pair else "")
            chart.dot(index, delta, _outcome_ink(entry, delta), "cross" if None in pair else "dot", tip)
    return chart


def learning_charts(entry: Entry) -> Iterator[Chart]:
    """Yield the curves of the validation metric, the training loss and the first few logged series."""
    titles = {"val_metric": ("Validation", entry.metric), "train_loss": ("Training loss", "loss")}
    logged = sorted(entry.curves.keys() - titles.keys())[:LOGGED_CURVES_SHOWN]
    for name in (*titles, *logged):
        if name in entry.curves:
            yield _curves(entry, name, *titles.get(name, (name, "")))


def _curves(entry: Entry, name: str, title: str, label: str) -> Chart:
    curves: dict[Any, Curve] = entry.curves[name]
    x = scales.linear("step", [step for curve in curves.values() for step in curve.step])
    values = [value for curve in curves.values() for value in (*curve.low, *curve.high)]
    chart = Chart(f"curve-{name}", title, x, scales.fitting(label, values, log_beyond=5))
    for role in (role for role in ROLES if role in curves):
        curve = curves[role]
        low, middle, high = (
            list(map(chart.point, curve.step, ys)) for ys in (curve.low, curve.middle, curve.high)
        )
        chart.marks += [Area(low + high[::-1], role), Line(middle, role), Marker(middle[-1], role)]
        chart.legend.append((role, entry.arm_name(role)))
    return chart


def signature_charts(entry: Entry) -> Iterator[Chart]:
    """Yield a chart of both arms' measured values for each prediction that has any."""
    for prediction in entry.report.mechanism_signature.predictions:
        values = [value for role in ROLES for value in prediction.measured(role) if value is not None]
        if not values:
            continue
        limits = [end for end in (prediction.low, prediction.high) if end is not None]
        x = scales.categories("", [entry.arm_name(role) for role in ROLES], longest=24)
        y = scales.fitting("measured", values + limits, log_beyond=1000)
        chart = Chart(f"signature-{prediction.name}", prediction.name, x, y)
        if limits:
            chart.band(prediction.low, prediction.high, "good")
            chart.legend.append(("good", "predicted"))
        for limit in limits:
            chart.level(limit, "good", "dashed")
        for side, role in enumerate(ROLES):
            measured = prediction.measured(role)
            for index, value in enumerate(measured):
                if value is not None:
                    chart.dot(
                        side + 0.4 * ((index + 0.5) / len(measured) - 0.5),
                        value,
                        role,
                        tip=number_text(value),
                    )
            if all(value is None for value in measured):
                chart.marks.append(Label((x.position(side), 0.45), "plain", "no value"))
        yield chart


def gain_scale(entries: Sequence[Entry]) -> scales.Scale:
    """Return an axis that holds the gains and the intervals of all these entries."""
    ends = (end for entry in entries for key in INTERVALS for end in entry.gain_interval(key))
    gains = (entry.row["gain_pct"] for entry in entries)
    return scales.gains(value for value in (*gains, *ends) if value is not None)


def forest_positions(entry: Entry, scale: scales.Scale) -> dict[str, tuple[float, float]]:
    """Return where an entry's two intervals start and end. An unbounded one runs to the border."""
    return {
        key: (0.0 if low is None else scale.clamped(low), 1.0 if high is None else scale.clamped(high))
        for key in INTERVALS
        for low, high in [entry.gain_interval(key)]
        if not entry.row["imported"] or (low, high) != (None, None)
    }


def forest(entries: Sequence[Entry], name: str) -> Chart:
    """Return the forest plot, which has a row with the gain and its intervals for each entry."""
    several_tracks = len({entry.row["track"] for entry in entries}) > 1
    names = [entry.heading if several_tracks else entry.contender for entry in reversed(entries)]
    x, y = gain_scale(entries), scales.categories("", names, most=len(names), longest=44)
    chart = Chart(name, "Thick: the plain 95% interval. Thin: adjusted, as the verdict is.", x, y)
    chart.marks.append(Line([(x.position(0), 0), (x.position(0), 1)], "plain", "dashed"))
    for index, entry in enumerate(reversed(entries)):
        if entry.row["gain_pct"] is None:  # only signs were tested, or the baseline's mean is zero
            continue
        ink, height = VERDICT_INKS.get(entry.row["verdict"], "plain"), y.position(index)
        for key, ends in forest_positions(entry, x).items():
            chart.marks.append(
                Line([(end, height) for end in ends], ink, "thick" if key == "ci95" else "thin")
            )
        chart.marks.append(Marker((x.clamped(entry.row["gain_pct"]), height), ink))
    verdicts = dict.fromkeys(entry.row["verdict"] for entry in entries)
    for ink in ("good", "plain", "bad"):
        if meanings := [verdict for verdict in verdicts if VERDICT_INKS.get(verdict, "plain") == ink]:
            chart.legend.append((ink, " or ".join(meanings)))
    return chart
