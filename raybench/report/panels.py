"""The forms from which every output makes a result that stands beside the verdicts, such as an ablation."""

from collections.abc import Sequence
from typing import NamedTuple

from raybench.analysis.document import Document
from raybench.report import scales
from raybench.report.drawing import Chart, Ink, Line, Marker

NOTHING = "–"
VERDICT_INKS: dict[str, Ink] = {"helps": "good", "no worse": "good", "harms": "bad"}
LONGEST_NAME = 22

Ends = Sequence[float | None]


class TextTable(NamedTuple):
    """A table of text. Its first `text_columns` hold words, and the others numbers."""

    explanation: str
    headings: Sequence[str]
    rows: list[list[str]]
    text_columns: int

    @property
    def typeset_rows(self) -> list[list[str]]:
        """The rows, with true minus signs in their numbers."""
        words = self.text_columns
        return [[*row[:words], *(cell.replace("-", "−") for cell in row[words:])] for row in self.rows]


class Panel(NamedTuple):
    """An answer with its table, and perhaps a chart. All of it is plain text, which each output escapes."""

    heading: str
    word: str
    """The answer in a word or two."""
    ink: Ink
    sentence: str
    table: TextTable
    charts: Sequence[Chart] = ()

    @property
    def standalone(self) -> TextTable:
        """The table, with an explanation that holds all the rest, for a paper."""
        explanation = f"{self.heading}: {self.word}. {self.sentence} {self.table.explanation}"
        return self.table._replace(explanation=explanation)


class ForestRow(NamedTuple):
    """An estimate with its interval, and perhaps a wider one. An end that is None is open."""

    name: str
    ink: Ink
    estimate: float | None
    thick: Ends
    thin: Ends | None = None


def contender(document: Document) -> str:
    """Return the idea's name, followed by its rival's if that is not the track's baseline."""
    rival = document.bench_report.baseline.name
    return f"{document.idea}" if rival in (None, "baseline") else f"{document.idea} against {rival}"


def forest_of(name: str, title: str, axis: str, rows: Sequence[ForestRow], unit: str = "") -> Chart:
    """Return a chart with a row for each estimate, from the top down, and a dashed line at zero."""
    values = (v for row in rows for v in (row.estimate, *row.thick, *(row.thin or ())) if v is not None)
    x = scales.linear(axis, [0.0, *values], unit)
    y = scales.categories("", [row.name for row in reversed(rows)], most=len(rows), longest=LONGEST_NAME)
    chart = Chart(name, title, x, y, rows=len(rows))
    chart.marks.append(Line([(x.position(0), 0), (x.position(0), 1)], "plain", "dashed"))
    for index, row in enumerate(reversed(rows)):
        if row.estimate is None:
            continue
        height = y.position(index)
        for ends in filter(None, (row.thin, row.thick)):
            line = [(border if end is None else x.clamped(end), height) for border, end in enumerate(ends)]
            chart.marks.append(Line(line, row.ink, "thick" if ends is row.thick else "thin"))
        tip = f"{row.name}: {scales.number_text(row.estimate, 3)}{unit}"
        chart.marks.append(Marker((x.clamped(row.estimate), height), row.ink, tip=tip))
    return chart
