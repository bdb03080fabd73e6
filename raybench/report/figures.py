"""Draws the report's charts with matplotlib, and saves them as files for papers and slides."""

import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from raybench.analysis.sentences import shortened
from raybench.report import breakdowns, charts, scaling
from raybench.report.drawing import Area, Chart, Label, Line, Marker
from raybench.report.entries import Entry
from raybench.report.escaping import Slugs, one_line
from raybench.report.saving import save

FOREST_ROWS = 50

_COLOURS = {
    "baseline": "#7d8797",
    "idea": "#4f46e5",
    "good": "#0f8560",
    "bad": "#d1402f",
    "warn": "#b45309",
    "plain": "#5b6474",
}
_STROKES: dict[str, dict[str, Any]] = {
    "solid": {"linewidth": 1.6},
    "thin": {"linewidth": 0.8, "alpha": 0.7},
    "dashed": {"linewidth": 0.9, "linestyle": "--"},
    "thick": {"linewidth": 3.2, "alpha": 0.55, "solid_capstyle": "butt"},
}
_SHAPES: dict[str, dict[str, Any]] = {
    "dot": {"marker": "o", "markersize": 4},
    "faint": {"marker": "o", "markersize": 2.5, "alpha": 0.3},
    "end": {"marker": "s", "markersize": 4.5},
    "ring": {"marker": "o", "markersize": 10, "markerfacecolor": "none"},
    "cross": {"marker": "x", "markersize": 6},
    "above": {"marker": "^", "markersize": 5},
    "below": {"marker": "v", "markersize": 5},
}
STYLE: dict[Any, Any] = {
    # Names are users' text, never TeX.
    "text.usetex": False,
    "text.parse_math": False,
    "font.size": 8.5,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
}


def write_figures(entries: Sequence[Entry], folder: Path, form: str) -> Iterator[Path]:
    """Write the forest plot and a folder of charts for each ladder and verdict, and yield the paths."""
    plotted = [entry for entry in entries if entry.row["gain_pct"] is not None]
    for page, start in enumerate(range(0, len(plotted), FOREST_ROWS), 1):
        rows = plotted[start : start + FOREST_ROWS]
        chart = charts.forest(rows, "forest" if page == 1 else f"forest-{page}")
        yield write_figure(chart, folder / f"{chart.name}.{form}", (6.8, 1.3 + 0.2 * len(rows)), grid="x")
    folders = Slugs()
    for ladder in scaling.ladders_in([entry.document for entry in entries]):
        own = folder / folders.new(ladder.heading)
        for chart in scaling.ladder_charts(ladder):
            yield _write_small(chart, own / f"{chart.name}.{form}")
    for panel in breakdowns.track_panels([entry.document for entry in entries]):
        own = folder / folders.new(panel.heading)
        yield from (_write_small(chart, own / f"{chart.name}.{form}") for chart in panel.charts)
    for entry in entries:
        own, names = folder / folders.new(entry.heading), Slugs()
        for chart in charts.charts_of(entry):
            yield _write_small(chart, own / f"{names.new(chart.name)}.{form}")


def _write_small(chart: Chart, path: Path) -> Path:
    if chart.rows:
        return write_figure(chart, path, (4.8, 1.0 + 0.25 * chart.rows), grid="x")
    return write_figure(chart, path, (3.6, 2.7), grid="y")


def write_figure(chart: Chart, path: Path, inches: tuple[float, float], grid: Any) -> Path:
    """Save a chart in the format that the end of its path names."""
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=inches, layout="constrained")
        draw_chart(figure, chart, grid)
        content = io.BytesIO()
        figure.savefig(content, format=path.suffix[1:], dpi=200)
    save(path, content.getvalue())
    return path


def draw_chart(figure: Figure | SubFigure, chart: Chart, grid: Any) -> None:
    """Draw a chart into a figure. `grid` names the axis that gets grid lines."""
    axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1))
    for axis, scale in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        axis.set_ticks([at for at, _ in scale.ticks], [one_line(text) for _, text in scale.ticks])
        axis.set_label_text(one_line(shortened(scale.label, 50)))
    axes.grid(axis=grid)
    axes.set_title(one_line(shortened(chart.title, 70)), loc="left", fontsize=9)
    for mark in chart.marks:
        _draw(axes, mark)
    if chart.legend:
        handles = [Patch(color=_COLOURS[ink]) for ink, _ in chart.legend]
        labels = [one_line(shortened(text, 28)) for _, text in chart.legend]
        figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, handlelength=0.8)


def _draw(axes: Axes, mark: Line | Area | Marker | Label) -> None:
    colour = _COLOURS[mark.ink]
    if isinstance(mark, Line):
        axes.plot(
            [x for x, _ in mark.points], [y for _, y in mark.points], color=colour, **_STROKES[mark.stroke]
        )
    elif isinstance(mark, Area):
        axes.fill(*zip(*mark.outline, strict=True), color=colour, alpha=0.13, linewidth=0)
    elif isinstance(mark, Marker):
        axes.plot(*mark.at, color=colour, clip_on=False, **_SHAPES[mark.shape])
    else:
        offset = (0, -14 if mark.below else 8)
        axes.annotate(mark.text, mark.at, offset, textcoords="offset points", color=colour, ha=mark.side)
