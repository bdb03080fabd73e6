"""Shows a line of the gate: as text, and as a chart of its incumbent over time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raybench.analysis.gate import latest_totals, mean_score, total_sentence
from raybench.analysis.sentences import counted, number, shortened
from raybench.errors import InputError
from raybench.lake.line import GateLine, Row, number_made_by
from raybench.report import drawing, scales
from raybench.report.escaping import one_line
from raybench.report.writing import FIGURE_FORMATS

ROOM_FOR_LOSERS = 0.6
"""The chart reaches this share of the incumbents' range beyond the worst of them."""


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that `raybench incumbent` prints."""
    yield one_line(
        f"Line {summary['line']}: {counted(summary['candidates'], 'candidate')} in "
        f"{counted(summary['runs'], 'run')}. {summary['kept']} kept, {summary['discarded']} discarded, "
        f"{summary['crashed']} crashed."
    )
    yield f"\nIncumbent  {one_line(shortened(summary['metric'], 12)):>12}  {'Gain':>10}  Edit"
    for entry in summary["incumbents"]:
        gain = "" if entry["gain"] is None else number(entry["gain"], True, 3)
        named = entry["candidate"] if entry["candidate"] != "." else ", ".join(entry["changed"])
        edit = one_line(shortened(entry["note"] or named, 70))
        yield f"{entry['number']:>9}  {number(entry['score'], digits=6):>12}  {gain:>10}  {edit}"
    if settings := ",".join(f"{knob}={value}" for knob, value in summary["settings"].items()):
        yield f"\nThe incumbent's settings are {one_line(settings)}."
    yield f"\n{one_line(total_sentence(summary))}"


def check_chart_name(path: Path) -> None:
    if path.suffix[1:].lower() not in FIGURE_FORMATS:
        raise InputError(f"The name {path} does not say what to write.", "End it in .png, .svg or .pdf.")


def write_chart(line: GateLine, path: Path) -> None:
    from raybench.report.figures import write_figure

    write_figure(line_chart(line), path, (6.8, 3.4), grid="y")


def line_chart(line: GateLine) -> drawing.Chart:
    """Return the chart of each candidate's score in turn, with the incumbent's as a staircase."""
    rows, first = sorted(line.rows, key=lambda row: (row["incumbent"] >= 0, row["written_at"])), line.rows[0]
    turns = {number_made_by(row): turn for turn, row in enumerate(rows) if row in line.incumbents}
    levels = {turns[number]: level for number in turns if (level := _level(line, number)) is not None}
    totals = [total for total in latest_totals(line) if total["metric"] == first["metric"]]
    held_out = {0: mean_score(totals[-1]["start_scores"])} if totals else {}
    held_out |= {turns[t["incumbent"]]: mean_score(t["scores"]) for t in totals if t["incumbent"] in turns}
    shown = [value for value in (*levels.values(), *held_out.values()) if value is not None]
    shown += [mean for row in line.incumbents if (mean := mean_score(row["scores"])) is not None]
    low, high = min(shown, default=0.0), max(shown, default=0.0)
    noise = next((row["sd"] for row in reversed(rows) if row["sd"]), 0.0)
    room, lower = max(ROOM_FOR_LOSERS * (high - low), 4 * noise), first["lower_is_better"]
    y = scales.linear(
        first["metric"], [low - (2 * noise if lower else room), high + (room if lower else 2 * noise)]
    )
    x = scales.linear("candidate", [0, max(5, len(rows) - 1)])
    chart = drawing.Chart("incumbent", f"The incumbent of line {line.name}", x, y)
    chart.legend = [("idea", "incumbent, all its runs"), ("good", "kept"), ("baseline", "discarded")]
    ends = [*list(levels)[1:], len(rows) - 1]
    stairs = [
        chart.point(at, level)
        for (start, level), end in zip(levels.items(), ends, strict=False)
        for at in (start, end)
    ]
    chart.marks.append(drawing.Line(stairs, "idea"))
    for turn, row in enumerate(rows[1:], 1):
        score = mean_score(row["scores"])
        if score is None or None in row["scores"]:
            chart.marks.append(drawing.Marker((x.position(turn), float(lower)), "bad", "cross"))
        else:
            chart.dot(turn, score, "good" if row["decision"] == "keep" else "baseline")
    if any(mark.ink == "bad" for mark in chart.marks):
        chart.legend.append(("bad", "no score"))
    for turn, score in held_out.items():
        if score is not None:
            chart.dot(turn, score, "warn", "ring")
    chart.legend += [("warn", "runs that chose nothing")] * bool(held_out)
    return chart


def _level(line: GateLine, number: int) -> float | None:
    """Return the mean of all the runs that an incumbent had by the end of its reign."""
    made: list[Row] = [row for row in line.incumbents if number_made_by(row) == number]
    faced = [row for row in line.rows if row["incumbent"] == number]
    scores = {
        run: score
        for rows, prefix in ((made, ""), (faced, "incumbent_"))
        for row in rows
        for run, score in zip(row[f"{prefix}run_ids"] or (), row[f"{prefix}scores"] or (), strict=True)
    }
    return mean_score(list(scores.values()))
