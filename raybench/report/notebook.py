"""Shows a sweep's verdicts in a notebook, as a table or as a matplotlib figure."""

import html
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raybench.analysis.document import Document
from raybench.analysis.sentences import listing
from raybench.errors import InputError
from raybench.lake import Lake
from raybench.report import charts, terminal
from raybench.report.entries import add_curves, gather
from raybench.report.escaping import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEADINGS = (
    "idea",
    "track",
    "verdict",
    "metric",
    "baseline",
    "with idea",
    "change",
    "95% interval",
    "adj. p",
    "seeds",
)
COLOURS = {"helps": "#15966b", "no worse": "#15966b", "harms": "#dc4a38", "not judged": "#b062c9"}
"""Legible on a light theme and on a dark one."""
CHARTS_ACROSS = 3


def as_html(documents: Sequence[Document], footer: str) -> str:
    """Return a table of the verdicts, with the terminal's text folded under it."""
    head = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
    rows = "".join(map(_row, terminal.wins_first(documents)))
    lines = (line for document in documents for line in terminal.verdicts([document], ladders=False))
    details = terminal.as_text([*lines, *terminal.track_lines(documents), *terminal.ladder_lines(documents)])
    # These classes keep a notebook from reading a name with dollar signs as TeX.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
        f"<details{' open' * (len(documents) == 1)}><summary>{html.escape(footer)}</summary>"
        f"<pre>{html.escape(details)}</pre></details></div>"
    )


def _row(document: Document) -> str:
    report, verdict = document.bench_report, document.practical_verdict
    blocked = f", blocked by {listing(codes)}" if (codes := document.blocking) else ""
    texts = (
        document.idea,
        report.track,
        verdict + blocked,
        report.metric,
        *terminal.statistic_cells(document),
    )
    cells = [html.escape(one_line(text or "")) for text in texts]
    cells[2] = f'<b style="color: {COLOURS.get("harms" if blocked else verdict, "inherit")}">{cells[2]}</b>'
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def plot(lake: Lake, sweep_id: str, idea: str | None, track: str | None) -> "Figure":
    """Draw every chart of one verdict, or the forest plot if several verdicts match."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from raybench.report.figures import STYLE, draw_chart

    class Shown(Figure):
        def _repr_png_(self) -> bytes:
            """A notebook shows a plain Figure only once pyplot has been used."""
            content = io.BytesIO()
            self.savefig(content, format="png", dpi=100)
            return content.getvalue()

    found, _ = gather(lake, sweep=sweep_id, ideas=[idea] if idea else [], tracks=[track] if track else [])
    entries = [entry for entry in found if entry.document.system_judged]
    if not entries:
        raise InputError("No idea was judged, so there is nothing to plot.", "Print the result to see why.")
    with rc_context(STYLE):
        if len(entries) > 1:
            figure = Shown(figsize=(6.8, 1.3 + 0.25 * len(entries)), layout="constrained")
            draw_chart(figure, charts.forest(entries, "forest"), "x")
            return figure
        add_curves(lake, entries)
        drawn = charts.charts_of(entries[0])
        rows = max(1, math.ceil(len(drawn) / CHARTS_ACROSS))
        figure = Shown(figsize=(3.6 * CHARTS_ACROSS, 2.8 * rows), layout="constrained")
        figure.suptitle(one_line(f"{entries[0].heading}: {entries[0].row['verdict']}"))
        for panel, chart in zip(
            figure.subfigures(rows, CHARTS_ACROSS, squeeze=False).flat, drawn, strict=False
        ):
            draw_chart(panel, chart, "y")
        return figure
