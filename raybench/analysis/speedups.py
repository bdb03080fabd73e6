"""Builds the report of a speed-up: in the baseline's length, and against what the idea itself cost."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from raybench.analysis.document.scaling import EstimateReport, LengthReport, SpeedupReport
from raybench.analysis.evidence import Row
from raybench.analysis.sentences import error_line, listing, number
from raybench.lake import Lake
from raybench.protocol.comparison import Comparison
from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import Outcome
from raybench.protocol.speedup import SpeedupSearch
from raybench.stats.means import Estimate

COLUMNS = {"steps": "steps", "arithmetic": "flops", "time": "seconds"}
LEAST_TIMING_ERROR = 0.05
"""Two timings of the same work differ by about this share, however steady a few of them look."""


def estimate_report(estimate: Estimate, factor: float = 1.0) -> EstimateReport:
    value, *ends = (None if number is None else number * factor for number in estimate)
    return EstimateReport(estimate=value, ci95=ends)


def run_costs(lake: Lake, decided: Sequence[tuple[Comparison, Outcome]]) -> dict[str, Row]:
    """Return the costs of the finished runs that these speed-ups can rest on, by their ids."""
    seeds = {seed for _, outcome in decided if outcome.speedup for seed in outcome.speedup.seeds}
    if not seeds:
        return {}
    tracks = {comparison.track.id for comparison, _ in decided}
    runs = lake.scan("runs").filter(
        pl.col("seed").is_in(seeds), pl.col("track_id").is_in(tracks), status="ok"
    )
    return {row["run_id"]: row for row in runs.select("run_id", *COLUMNS.values()).collect().to_dicts()}


def speedup_report(
    comparison: Comparison, search: SpeedupSearch, costs: Mapping[str, Row], blocking: Sequence[str]
) -> SpeedupReport:
    """Return what a search found. `costs` comes from `run_costs`, and `blocking` lists findings' codes."""
    length = search.estimate()
    report = SpeedupReport(
        **estimate_report(length).as_json(),
        knob=search.length.knob,
        seeds=list(search.seeds),
        cut_short=search.cut_short and error_line(search.cut_short),
    )
    for ratio, baseline in sorted(search.baselines.items()):
        config = baseline.tuning.best
        report.lengths.append(
            LengthReport(
                value=config.get(report.knob, search.usual),
                ratio=ratio,
                cfg=dict(config),
                mean=float(np.mean(baseline.finite)),
                failures=len(search.seeds) - len(baseline.finite),
                gain=estimate_report(search.leads[ratio].estimate(ALPHA)),
                run_ids=comparison.run_ids("baseline", "confirm", config, search.seeds),
            )
        )
    if search.idea and search.baselines:
        report.idea_mean = float(np.mean(search.idea.finite))
        report.idea_failures = len(search.seeds) - len(search.idea.finite)
        report.idea_run_ids = comparison.run_ids("idea", "confirm", search.idea.tuning.best, search.seeds)
        for measure, column in COLUMNS.items():
            idea = _amounts(report.idea_run_ids, column, costs)
            spent = {at.ratio: _amounts(at.run_ids, column, costs) for at in report.lengths}
            if idea and all(spent.values()):
                setattr(report, measure, cost_ratio(length, spent, idea, timed=measure == "time"))
    doubt = f"the verdict is blocked by {listing(blocking)}" if blocking else ""
    if report.idea_failures > min((at.failures for at in report.lengths), default=0):
        doubt = "the idea diverged more often than the baseline"
    if search.outcome.step_size_only or search.outcome.tuning_luck:
        doubt = "the cross-check put the difference down to tuning"
    for measure, cost in report.costs().items():
        low, high = cost.ci95
        report.saves += [measure] * (not doubt and low is not None and low > 1)
        report.loses += [measure] * (high is not None and high < 1)
    report.sentence = _sentence(report, doubt)
    return report


def cost_ratio(
    length: Estimate, baseline: Mapping[float, Sequence[float]], idea: Sequence[float], *, timed: bool
) -> EstimateReport:
    """Divide the baseline's cost at the matching length by the idea's. Both list the costs of single runs.

    A cost is taken to be linear in the length. If it is `timed`, the interval also allows for its scatter.
    """
    from scipy.special import stdtrit

    ratios, means = np.array(list(baseline)), np.array([np.mean(runs) for runs in baseline.values()])
    rate, start = np.polyfit(ratios, means, 1, w=1 / means) if len(ratios) > 1 else (0.0, 0.0)
    if rate <= 0 or start < 0:
        rate, start = np.mean(means / ratios), 0.0
    value, low, high = (
        None if at is None else round(float((start + rate * at) / np.mean(idea)), 10) for at in length
    )
    if not timed:
        return EstimateReport(estimate=value, ci95=[low, high])
    misfit = np.log(means / (start + rate * ratios))
    # Runs that train side by side share the machine's load, so only the lengths are separate timings.
    freedom = max(2, len(ratios) - 2)
    between_lengths = stdtrit(freedom, 1 - ALPHA / 2) * math.sqrt(misfit @ misfit / freedom)
    errors = [np.std(np.log(runs)) / math.sqrt(len(runs)) for runs in (idea, baseline[1.0])]
    reach = math.hypot(*(max(between_lengths, 2 * error, 2 * LEAST_TIMING_ERROR) for error in errors))

    def widened(end: float | None, side: int) -> float | None:
        centre = value or end
        return end and centre and centre * math.exp(side * math.hypot(math.log(end / centre), reach))

    return EstimateReport(estimate=value, ci95=[widened(low, -1), widened(high, 1)])


def ratio_text(ratio: EstimateReport) -> str:
    """Format a ratio and its interval, as in "1.52× (1.31 to 1.8)" or "over 4×"."""
    low, high = (None if end is None else number(end, digits=3) for end in ratio.ci95)
    ends = f"{low} to {high}" if low and high else f"over {low}" if low else f"under {high}" if high else ""
    if ratio.estimate is None:
        return f"{ends}×" if ends else "not known"
    return f"{number(ratio.estimate, digits=3)}× ({ends or 'unbounded'})"


def _amounts(run_ids: Sequence[str], column: str, costs: Mapping[str, Row]) -> list[float]:
    runs = [costs[run_id] for run_id in run_ids if run_id in costs]
    if column == "seconds":
        # Counting arithmetic slows a run of the reference loop, so the time is taken from the others.
        runs = [run for run in runs if run["flops"] is None] or runs
    return [run[column] for run in runs if run[column]]


def _sentence(report: SpeedupReport, doubt: str) -> str:
    unit = "steps" if report.knob == "epochs" else report.knob
    low, high = (None if end is None else number(end, digits=3) for end in report.ci95)
    tried = [number(at.ratio, digits=3) for at in report.lengths]
    if report.estimate is not None:
        opening = f"The tuned baseline needs {ratio_text(report)} its {unit} to match the idea."
    elif low and report.cut_short:
        opening = f"The tuned baseline needs more than {low}× its {unit} to match the idea."
    elif low:
        opening = f"The tuned baseline did not catch up at any length tried, up to {tried[-1]}× its {unit}"
        opening += "." if low == tried[-1] else f", and is shown to lose up to {low}×."
    elif high:
        opening = f"The tuned baseline beats the idea with only {high}× its {unit}."
    else:
        opening = "The speed-up is not known."
    sentences = [opening]
    if report.loses:
        sentences.append(f"The idea loses in {listing(report.loses)}: the baseline gets as far for less.")
    if report.saves:
        sentences.append(f"The idea saves {listing(report.saves)}.")
    if doubt:
        sentences.append(f"No saving is claimed, since {doubt}.")
    elif report.lengths and not report.loses and not report.saves:
        sentences.append("No saving is shown, once the idea's own cost is counted.")
    if report.cut_short:
        sentences.append(f"The search ended early: {report.cut_short.rstrip('.')}.")
    return " ".join(sentences)
