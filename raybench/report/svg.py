"""Renders a chart as inline SVG, which the page's style sheet colours."""

from markupsafe import Markup, escape

from raybench.analysis.sentences import shortened
from raybench.report.drawing import Area, Chart, Label, Line, Marker, Point
from raybench.report.escaping import one_line

WIDTH, HEIGHT, TOP, RIGHT = 380, 232, 10, 12
CHARACTER = 6.4
ROW_HEIGHT = 24

_SHAPES = {
    "end": "m-3.2-3.2h6.4v6.4h-6.4z",
    "cross": "m-4-4l8 8m0-8l-8 8",
    "above": "m0-4l4.5 8h-9z",
    "below": "m0 4l4.5-8h-9z",
}
_RADII = {"dot": 3, "faint": 2, "ring": 7}
_ANCHORS = {"left": "start", "center": "middle", "right": "end"}


def _text(text: str) -> str:
    return str(escape(one_line(text)))


class _Canvas:
    def __init__(self, chart: Chart) -> None:
        self.left = round(28 + CHARACTER * max((len(text) for _, text in chart.y.ticks), default=0))
        self.height = 50 + ROW_HEIGHT * chart.rows if chart.rows else HEIGHT
        self.bottom = self.height - (40 if chart.x.label else 24)

    def x(self, position: float) -> float:
        return round(self.left + position * (WIDTH - RIGHT - self.left), 1)

    def y(self, position: float) -> float:
        return round(self.bottom - position * (self.bottom - TOP), 1)

    def points(self, points: list[Point]) -> str:
        return " ".join(f"{self.x(x):g},{self.y(y):g}" for x, y in points)

    def axes(self, chart: Chart) -> list[str]:
        grid = "".join(f"M{self.left} {self.y(at):g}H{WIDTH - RIGHT}" for at, _ in chart.y.ticks)
        ticks = "".join(f"M{self.x(at):g} {self.bottom}v4" for at, _ in chart.x.ticks)
        across, up = _text(shortened(chart.x.label, 44)), _text(shortened(chart.y.label, 30))
        return [
            f'<path class="grid" d="{grid}"/>',
            f'<path class="axis" d="M{self.left} {self.bottom}H{WIDTH - RIGHT}{ticks}"/>',
            '<g text-anchor="end">',
            *(
                f'<text x="{self.left - 6}" y="{self.y(at) + 4:g}">{_text(t)}</text>'
                for at, t in chart.y.ticks
            ),
            '</g><g text-anchor="middle">',
            *(
                f'<text x="{self.x(at):g}" y="{self.bottom + 17}">{_text(t)}</text>'
                for at, t in chart.x.ticks
            ),
            f'<text x="{self.x(0.5):g}" y="{self.height - 5}">{across}</text>',
            f'<text transform="translate(11 {self.y(0.5):g}) rotate(-90)">{up}</text></g>',
        ]

    def mark(self, mark: Line | Area | Marker | Label) -> str:
        if isinstance(mark, Line):
            return f'<polyline class="{mark.ink} {mark.stroke}" points="{self.points(mark.points)}"/>'
        if isinstance(mark, Area):
            return f'<polygon class="{mark.ink}" points="{self.points(mark.outline)}"/>'
        x, y = self.x(mark.at[0]), self.y(mark.at[1])
        if isinstance(mark, Label):
            place = f'x="{x:g}" y="{y + (19 if mark.below else -11):g}" text-anchor="{_ANCHORS[mark.side]}"'
            return f'<text class="{mark.ink} label" {place}>{_text(mark.text)}</text>'
        if mark.shape in _RADII:
            tag, geometry = "circle", f'cx="{x:g}" cy="{y:g}" r="{_RADII[mark.shape]}"'
        else:
            tag, geometry = "path", f'd="M{x:g} {y:g}{_SHAPES[mark.shape]}"'
        ending = f"><title>{_text(mark.tip)}</title></{tag}>" if mark.tip else "/>"
        return f'<{tag} class="{mark.ink} {mark.shape}" {geometry}{ending}'


def svg(chart: Chart) -> Markup:
    """Return the chart as an `<svg>` element."""
    canvas = _Canvas(chart)
    opening = f'<svg viewBox="0 0 {WIDTH} {canvas.height}" role="img" aria-label="{_text(chart.title)}">'
    return Markup("".join([opening, *canvas.axes(chart), *map(canvas.mark, chart.marks), "</svg>"]))
