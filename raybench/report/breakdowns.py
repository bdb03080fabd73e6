"""Builds the panels of an idea's answer over several tracks, of its parts, and of its further metrics."""

import math
from collections.abc import Iterator, Sequence

from raybench.analysis import pooling
from raybench.analysis.document import Document
from raybench.analysis.document.ablation import AblationReport, ChangeReport
from raybench.analysis.document.further_metrics import FurtherMetric
from raybench.analysis.document.over_tracks import OverTracksReport
from raybench.analysis.sentences import config_text, counted, listing, number
from raybench.report.drawing import Ink
from raybench.report.panels import (
    NOTHING,
    VERDICT_INKS,
    Ends,
    ForestRow,
    Panel,
    TextTable,
    contender,
    forest_of,
)

MOST_PANELS = 8
GAIN = "A gain is a share of the baseline's score, and positive is better. Stopping early inflates it, so"
ADDING_UP: dict[str, tuple[str, Ink]] = {
    "yes": ("the parts add up", "good"),
    "no": ("the parts interact", "warn"),
    "not known": ("not known whether the parts add up", "plain"),
}


def track_panels(documents: Sequence[Document]) -> list[Panel]:
    """Return a panel for each idea that these documents judge on several tracks, or one for all of many."""
    answers = [(contender(group[0]), pooling.pooled(group)) for group in pooling.on_several_tracks(documents)]
    if len(answers) <= MOST_PANELS:
        return [_over_tracks(name, answer) for name, answer in answers]
    rows = [
        [
            name,
            _word(answer),
            str(len(answer.tracks)),
            *_cells(answer.gain_pct, answer.ci95, "%"),
            _cells(answer.gain_pct, answer.ci95_like_tasks, "%")[1],
        ]
        for name, answer in sorted(answers, key=lambda named: -(named[1].gain_pct or 0))
    ]
    headings = ("idea", "answer", "tracks", "mean gain", "95%: these tracks", "95%: tasks like them")
    table = TextTable(f"{GAIN} these take only each track's first look.", headings, rows, 2)
    sentence = "`raybench report --idea NAME` shows an idea's tracks."
    return [Panel("Over several tracks", counted(len(rows), "idea"), "plain", sentence, table)]


def verdict_panels(document: Document) -> Iterator[Panel]:
    """Yield the panels that belong to one verdict."""
    report = document.bench_report
    if report.ablation:
        yield _parts(document, report.ablation)
    if report.further_metrics:
        yield _further_metrics(document, report.further_metrics)


def standalone_tables(documents: Sequence[Document]) -> Iterator[TextTable]:
    """Yield the table of every panel, each under a heading that names its idea and track."""
    yield from (panel.standalone for panel in track_panels(documents))
    for document in documents:
        for panel in verdict_panels(document):
            heading = f"{panel.heading} of {contender(document)} on {document.bench_report.track}"
            yield panel._replace(heading=heading).standalone


def _word(answer: OverTracksReport) -> str:
    return f"{answer.verdict} on {answer.covers}" if answer.verdict in VERDICT_INKS else answer.verdict


def _over_tracks(name: str, answer: OverTracksReport) -> Panel:
    ink = "warn" if answer.verdict == "mixed" else VERDICT_INKS.get(answer.verdict, "plain")
    rows = [
        ForestRow(t.track, VERDICT_INKS.get(t.verdict, "plain"), t.gain_pct, t.ci95) for t in answer.tracks
    ]
    rows.append(ForestRow("mean: these tracks", "idea", answer.gain_pct, answer.ci95))
    if answer.ci95_like_tasks != [None, None]:
        rows.append(ForestRow("mean: tasks like them", "idea", answer.gain_pct, answer.ci95_like_tasks))
    verdicts = [*(track.verdict for track in answer.tracks), "", ""]
    cells = [
        [row.name, v, *_cells(row.estimate, row.thick, "%")] for row, v in zip(rows, verdicts, strict=False)
    ]
    explanation = f"{GAIN} these take the idea's first {counted(answer.n_seeds or 0, 'run')} on each track."
    chart = forest_of("over-tracks", "Gain and its 95% interval", "gain over the baseline", rows, "%")
    return Panel(
        f"{name} on {counted(len(answer.tracks), 'track')}",
        _word(answer),
        ink,
        answer.summary,
        TextTable(explanation, ("track", "verdict", "gain", "95% interval"), cells, 2),
        [chart] * any(row.estimate is not None for row in rows),
    )


def _parts(document: Document, ablation: AblationReport) -> Panel:
    sign = -1 if document.bench_report.lower_is_better else 1

    def gain(name: str, ink: Ink, change: ChangeReport, wider: Ends | None = None) -> ForestRow:
        def signed(ends: Ends) -> Ends:
            return [None if end is None else sign * end + 0.0 for end in ends][::sign]

        [estimate] = signed([change.delta_mean])
        return ForestRow(name, ink, estimate, signed(change.ci95), wider and signed(wider))

    parts = ablation.parts
    rows = [
        gain(part.name, VERDICT_INKS.get(part.verdict, "plain"), part, part.ci_adjusted) for part in parts
    ]
    rows += [
        gain("interaction", "baseline", ablation.interaction),
        gain("whole stack", "idea", ablation.total),
    ]
    words = [
        [part.verdict, NOTHING if part.best_cfg is None else config_text(part.best_cfg)] for part in parts
    ]
    cells = [
        [row.name, *told, *_cells(row.estimate, row.thick)]
        for row, told in zip(
            rows, [*words, ["", ""], ["", config_text(document.bench_report.idea.best_cfg)]], strict=True
        )
    ]
    metric = document.bench_report.metric
    explanation = (
        f"A part's gain is how much worse {metric} gets when it is left out and the rest is tuned anew, on "
        f"{counted(len(ablation.seeds), 'seed')}. The interaction is the stack's gain less the sum of those."
    )
    axis = f"gain: {'fall' if sign < 0 else 'rise'} in {metric}"
    chart = forest_of("parts", "Gain with its 95% (thick) and adjusted interval", axis, rows)
    word, ink = ADDING_UP[ablation.adds_up]
    if codes := document.blocking:
        word, ink = f"blocked by {listing(codes)}", "bad"
    return Panel(
        "Parts",
        word,
        ink,
        ablation.summary,
        TextTable(
            explanation, ("part", "verdict", "best config (part left out)", "gain", "95% interval"), cells, 3
        ),
        [chart] * any(row.estimate is not None for row in rows),
    )


def _further_metrics(document: Document, metrics: Sequence[FurtherMetric]) -> Panel:
    report = document.bench_report
    cells = [
        [
            metric.name,
            metric.shift,
            *(NOTHING if mean is None else number(mean) for mean in (metric.baseline_mean, metric.idea_mean)),
            *_cells(metric.delta_mean, metric.ci95),
            str(metric.n_runs),
        ]
        for metric in metrics
    ]
    explanation = (
        "A change is idea minus baseline, and its interval allows for the verdict's looks. It is called "
        "higher or lower only if it also holds when the number of metrics is allowed for."
    )
    if report.sampling == "fixed":
        explanation += " The intervals leave out the luck of the fixed test set."
    headings = ("metric", "with idea", "baseline", "idea", "change", "95% interval", "runs")
    return Panel(
        "Further metrics",
        "secondary",
        "plain",
        f"These come from the same runs, but only {report.metric} decides.",
        TextTable(explanation, headings, cells, 2),
    )


def _cells(estimate: float | None, ends: Ends, unit: str = "") -> list[str]:
    """Format an estimate and its interval to the decimal at which the interval's width has two digits."""
    if estimate is None:
        return [NOTHING] * 2
    low, high = ends
    width = abs(estimate) if low is None or high is None or low == high else high - low
    decimals = max(0, 1 - math.floor(math.log10(width))) if width else 0

    def text(value: float | None, missing: str) -> str:
        if value is None:
            return missing
        is_plain = value and decimals <= 6 and abs(value) < 1e9
        return (f"{value:+,.{decimals}f}" if is_plain else number(value, True, 3)) + unit

    span = "unbounded" if low is None and high is None else f"{text(low, '-inf')} to {text(high, 'inf')}"
    return [text(estimate, ""), span]
