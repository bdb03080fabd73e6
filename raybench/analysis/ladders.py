"""Builds the report of a ladder: the gain at each rung, the trend, and one sentence."""

from raybench.analysis.document.scaling import LadderReport, RungReport
from raybench.analysis.sentences import error_line, interval, number
from raybench.analysis.speedups import estimate_report
from raybench.protocol.ladder import LadderSearch
from raybench.protocol.plan import Rung
from raybench.stats.trend import GainTrend


def ladder_report(search: LadderSearch, rung: Rung) -> LadderReport:
    """Return what a search found, for the document of one of its rungs."""
    report = LadderReport(
        knob=rung.knob,
        value=rung.value,
        track=rung.track,
        per="doubling" if search.by_doublings else "unit",
        cut_short=search.cut_short and error_line(search.cut_short),
    )
    for judged in search.rungs:
        measured = RungReport(value=judged.rung.value, verdict=judged.outcome.verdict)
        if gain := search.gains.get(judged.comparison):
            baseline = search.baselines[judged.comparison]
            report.n_seeds, measured.baseline_mean = gain.per_seed.size, baseline.value
            measured.gain = estimate_report(gain.estimate(search.alpha))
            if side := baseline.sign(search.alpha):
                measured.gain_pct = estimate_report(gain.over(baseline * side).estimate(search.alpha), 100)
        report.rungs.append(measured)
    if trend := search.trend:
        report.shape = trend.word
        report.trend = estimate_report(trend.slope)
        report.trend_pct = estimate_report(trend.relative_slope, 100)
    report.sentence = _sentence(report, search.trend)
    if report.cut_short:
        report.sentence += f" Not all of it was measured: {report.cut_short.rstrip('.')}."
    return report


def trend_text(report: LadderReport) -> str:
    """Format the slope and its interval, as in "-0.02 (-0.03 to -0.01) for each doubling of width"."""
    if report.trend.estimate is None:
        return "not known"
    slope = f"{number(report.trend.estimate, True, 3)} ({interval(report.trend.ci95)})"
    return f"{slope} for each {report.per} of {report.knob}"


def _sentence(report: LadderReport, trend: GainTrend | None) -> str:
    knob = report.knob
    if trend is None:
        return f"How the gain changes with {knob} is not known, since fewer than two rungs were measured."
    first, *_, last = (rung for rung in report.rungs if rung.gain.estimate is not None)
    span = f"from {knob} {first.value:g} to {last.value:g}"
    if trend.shape == "reverses":
        below, above = ("helps", "harms") if trend.effect == "gain" else ("harms", "helps")
        return f"The {trend.effect} reverses {span}: the idea {below} at the low end and {above} higher up."
    if trend.shape == "holds":
        share = ", as a share of the baseline's score" if trend.holds_as_share else ""
        return f"The {trend.effect} holds {span}{share}: it changes by less than half its size."
    if trend.shape != "not known":
        return f"The {trend.effect} {trend.shape} {span}."
    reason = "neither a steady change nor its absence is shown" if trend.effect else "no rung shows one"
    return (
        f"How the {trend.effect or 'gain'} changes {span} is not known: {reason} on {report.n_seeds} seeds."
    )
