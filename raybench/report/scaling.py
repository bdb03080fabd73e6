"""Shows speed-ups and ladders: their lines for the terminal, their tables and their charts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raybench.analysis.document import Document
from raybench.analysis.document.scaling import COST_MEASURES, EstimateReport, LadderReport, SpeedupReport
from raybench.analysis.ladders import trend_text
from raybench.analysis.sentences import interval, listing, number
from raybench.analysis.speedups import ratio_text
from raybench.report import scales
from raybench.report.drawing import Area, Chart, Ink, Line
from raybench.report.panels import NOTHING, TextTable, contender

WORD_INKS: dict[str, Ink] = {"grows": "good", "holds": "good", "fades": "warn", "not known": "plain"}
TICK_ROOM = 0.11


class ShownLadder(NamedTuple):
    """A ladder, with the document of one of its rungs."""

    document: Document
    report: LadderReport
    blocking: Sequence[str]
    """The codes of its rungs' blocking findings."""

    @property
    def heading(self) -> str:
        return f"{contender(self.document)} on {self.report.track} across {self.report.knob}"

    @property
    def word(self) -> str:
        """The shape, with whatever blocks a rung."""
        return self.report.shape + (f", blocked by {listing(self.blocking)}" if self.blocking else "")

    @property
    def ink(self) -> Ink:
        return WORD_INKS.get(self.word, "bad")


def ladders_in(documents: Sequence[Document]) -> list[ShownLadder]:
    """Return each ladder that these documents stand on, once."""
    found: dict[tuple[str | None, ...], ShownLadder] = {}
    for document in documents:
        if ladder := document.bench_report.ladder:
            key = document.bench_report.sweep_id, document.idea, ladder.track
            earlier = found[key].blocking if key in found else ()
            found[key] = ShownLadder(document, ladder, sorted({*earlier, *document.blocking}))
    return list(found.values())


def speedup_lines(report: SpeedupReport | None) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each line of a speed-up in the terminal."""
    if report:
        yield "speed-up", report.sentence
        if costs := _further_costs(report):
            ratios = ", ".join(f"{name} {ratio_text(ratio)}" for name, ratio in costs.items())
            yield "", f"The baseline's cost to match, over the idea's: {ratios}."


def rung_table(ladder: LadderReport) -> TextTable:
    rows = [
        [
            f"{rung.value:g}",
            rung.verdict,
            number(rung.baseline_mean) if rung.baseline_mean is not None else NOTHING,
            *_signed_cells(rung.gain),
            NOTHING if rung.gain_pct.estimate is None else f"{number(rung.gain_pct.estimate, True, 3)}%",
        ]
        for rung in ladder.rungs
    ]
    explanation = f"Trend: {trend_text(ladder)}."
    if ladder.n_seeds:
        explanation += (
            f" Gains are on {ladder.n_seeds} seeds at every rung, and positive if the idea is better."
        )
    return TextTable(
        explanation, (ladder.knob, "verdict", "baseline", "gain", "95% interval", "share"), rows, 2
    )


def length_table(report: SpeedupReport) -> TextTable:
    knobs = [
        knob
        for knob in (report.lengths[0].cfg if report.lengths else ())
        if knob != report.knob and (knob == "lr" or len({str(at.cfg[knob]) for at in report.lengths}) > 1)
    ]
    rows = [
        [
            f"{at.value:g}",
            f"{number(at.ratio, digits=3)}×",
            *(number(at.cfg[knob]) for knob in knobs),
            number(at.mean) + (f" ({at.failures} diverged)" if at.failures else ""),
            *_signed_cells(at.gain),
        ]
        for at in report.lengths
    ]
    explanation = (
        f"Each length is a complete run, tuned anew. Both arms ran on {len(report.seeds)} seeds that the "
        f"verdict did not use, where the idea scored {number(report.idea_mean)}."
    )
    return TextTable(
        explanation, (report.knob, "length", *knobs, "baseline", "idea's lead", "95% interval"), rows, 0
    )


def scaling_tables(documents: Sequence[Document]) -> Iterator[TextTable]:
    """Yield a table of all the speed-ups, and one of each ladder, for a paper."""
    if table := speedup_table(documents):
        yield table
    for ladder in ladders_in(documents):
        table = rung_table(ladder.report)
        yield table._replace(
            explanation=f"{ladder.heading}: {ladder.word}. {ladder.report.sentence} {table.explanation}"
        )


def speedup_table(documents: Sequence[Document]) -> TextTable | None:
    measured = [(d, report) for d in documents if (report := d.bench_report.comparison.speedup)]
    measured.sort(key=lambda item: _place(item[0]))
    measures = [
        name for name in COST_MEASURES if any(name in _further_costs(report) for _, report in measured)
    ]
    rows = [
        [
            contender(document),
            document.bench_report.track or "",
            result_text(report),
            ratio_text(report),
            *(ratio_text(ratio) if (ratio := report.costs().get(name)) else NOTHING for name in measures),
        ]
        for document, report in measured
    ]
    explanation = (
        "Length is the multiple of its usual length that the tuned baseline needs to match the idea. The "
        "others divide its cost there by the idea's, so the idea saves above 1 and loses below. In brackets "
        "is the 95% interval."
    )
    headings = ("Idea", "Track", "Result", "Length", *(name.capitalize() for name in measures))
    return TextTable(explanation, headings, rows, 3) if rows else None


def result_text(report: SpeedupReport) -> str:
    """Say in a few words what an idea is shown to save and to lose."""
    saves, loses = ", ".join(report.saves), ", ".join(report.loses)
    return (
        "; ".join(filter(None, [loses and f"loses in {loses}", saves and f"saves {saves}"]))
        or "no saving shown"
    )


def speedup_charts(document: Document) -> Iterator[Chart]:
    """Yield the chart of the baseline's score at each length, and of where it meets the idea's."""
    bench, report = document.bench_report, document.bench_report.comparison.speedup
    if not report or report.idea_mean is None or len(report.lengths) < 2:
        return
    # The bars are those of the paired lead, so a bar that misses the idea's line shows a difference.
    level, sign = report.idea_mean, 1 if bench.lower_is_better else -1
    bars = [[level + sign * end for end in at.gain.ci95 if end is not None] for at in report.lengths]
    means = [level + sign * (at.gain.estimate or 0.0) for at in report.lengths]
    ratios = [at.ratio for at in report.lengths]
    x = _log_axis(f"the baseline's {report.knob}, as a multiple of the usual", ratios, "×")
    y = scales.linear(f"test {bench.metric}", [level, *means, *(end for bar in bars for end in bar)])
    chart = Chart("speedup", "Catching up", x, y)
    chart.legend = [("baseline", bench.baseline.name or "baseline"), ("idea", f"{document.idea} at 1×")]
    if report.estimate is not None:
        low, high = report.ci95
        left, right = 0.0 if low is None else x.clamped(low), 1.0 if high is None else x.clamped(high)
        chart.marks.append(Area([(left, 0), (right, 0), (right, 1), (left, 1)], "good"))
        chart.marks.append(Line([(x.clamped(report.estimate), end) for end in (0, 1)], "good", "dashed"))
        chart.legend.append(("good", "they match"))
    chart.level(level, "idea", "solid")
    chart.marks.append(Line(list(map(chart.point, ratios, means)), "baseline"))
    for at, mean, bar in zip(report.lengths, means, bars, strict=True):
        chart.marks.append(Line([chart.point(at.ratio, end) for end in bar], "baseline", "thin"))
        chart.dot(at.ratio, mean, "baseline", tip=f"{report.knob} {at.value:g}: {scales.number_text(mean)}")
    yield chart


def ladder_charts(ladder: ShownLadder) -> Iterator[Chart]:
    """Yield the chart of the gain at each rung in the metric's units, and as a share of the baseline's."""
    report, metric = ladder.report, ladder.document.bench_report.metric
    forms = (
        ("ladder", "Gain at each rung", f"gain in {metric}", "", "gain", report.trend),
        ("ladder-share", "As a share of the baseline", "gain", "%", "gain_pct", report.trend_pct),
    )
    for name, title, label, unit, key, trend in forms:
        gains: dict[float, EstimateReport] = {
            rung.value: gain for rung in report.rungs if (gain := getattr(rung, key)).estimate is not None
        }
        if trend.estimate is None:
            continue
        means = [gain.estimate or 0.0 for gain in gains.values()]
        ends = [end for gain in gains.values() for end in gain.ci95 if end is not None]
        by_doublings = report.per == "doubling"
        x = _log_axis(report.knob, list(gains)) if by_doublings else scales.linear(report.knob, gains)
        chart = Chart(name, title, x, scales.linear(label, [0, *means, *ends], unit))
        chart.legend = [("idea", "95% interval"), ("plain", "trend")]
        chart.level(0, "plain")
        positions = [math.log2(value) if by_doublings else value for value in gains]
        centre, middle = sum(positions) / len(positions), sum(means) / len(means)
        fitted = [middle + trend.estimate * (position - centre) for position in positions]
        chart.marks.append(Line(list(map(chart.point, gains, fitted)), "plain", "dashed"))
        for (value, gain), mean in zip(gains.items(), means, strict=True):
            chart.marks.append(
                Line([chart.point(value, end) for end in gain.ci95 if end is not None], "idea")
            )
            chart.dot(value, mean, "idea", tip=f"{report.knob} {value:g}: {scales.number_text(mean)}{unit}")
        yield chart


def _further_costs(report: SpeedupReport) -> dict[str, EstimateReport]:
    """Return the costs, without the steps if the idea took the usual number, since they repeat the length."""
    costs = report.costs().items()
    return {name: cost for name, cost in costs if name != "steps" or ratio_text(cost) != ratio_text(report)}


def _log_axis(label: str, values: Sequence[float], unit: str = "") -> scales.Scale:
    """Return a logarithmic axis whose ticks are these values, without those that would overlap."""
    position = scales.logarithmic(label, values).position
    ticks: list[tuple[float, str]] = []
    for value in sorted(values, key=lambda value: (value != 1, not math.log2(value).is_integer())):
        if all(abs(position(value) - at) > TICK_ROOM for at, _ in ticks):
            ticks.append((position(value), scales.number_text(value, 3) + unit))
    return scales.Scale(label, position, tuple(sorted(ticks)))


def _signed_cells(value: EstimateReport) -> list[str]:
    return (
        [NOTHING] * 2 if value.estimate is None else [number(value.estimate, True, 3), interval(value.ci95)]
    )


def _place(document: Document) -> tuple[str, str, float]:
    """Return a key that sorts by track, and keeps the rungs of a ladder in their order."""
    ladder = document.bench_report.ladder
    return (
        (ladder.track, document.idea or "", ladder.value)
        if ladder
        else (document.bench_report.track or "", "", 0)
    )
