"""Describes a chart as marks in a unit square, so that the page and the figure files draw the same."""

from dataclasses import dataclass, field
from typing import Literal

from raybench.report.scales import Scale

Point = tuple[float, float]
Ink = Literal["baseline", "idea", "good", "bad", "warn", "plain"]
Shape = Literal["dot", "faint", "end", "ring", "cross", "above", "below"]
Stroke = Literal["solid", "thin", "dashed", "thick"]


@dataclass(frozen=True)
class Line:
    """A line through points. Its `ink` is a role, such as `good`, for which each renderer picks a colour."""

    points: list[Point]
    ink: Ink
    stroke: Stroke = "solid"


@dataclass(frozen=True)
class Area:
    """A filled polygon."""

    outline: list[Point]
    ink: Ink


@dataclass(frozen=True)
class Marker:
    """A symbol at a point, with the `tip` that the page shows on hover."""

    at: Point
    ink: Ink
    shape: Shape = "dot"
    tip: str = ""


@dataclass(frozen=True)
class Label:
    """A text that is set above a point, or below it near the top of the chart."""

    at: Point
    ink: Ink
    text: str

    @property
    def side(self) -> Literal["left", "center", "right"]:
        return "left" if self.at[0] < 0.2 else "right" if self.at[0] > 0.8 else "center"

    @property
    def below(self) -> bool:
        return self.at[1] > 0.85


@dataclass
class Chart:
    """Two axes and the marks between them. The methods take values in the axes' own units."""

    name: str
    title: str
    x: Scale
    y: Scale
    marks: list[Line | Area | Marker | Label] = field(default_factory=list)
    legend: list[tuple[Ink, str]] = field(default_factory=list)
    rows: int = 0
    """The number of rows, in a chart that has one for each estimate. It then sets the chart's height."""

    def point(self, x: float, y: float) -> Point:
        """Return the position of a pair of values, moved inside the chart if it lies outside."""
        return self.x.clamped(x), self.y.clamped(y)

    def level(self, y: float, ink: Ink, stroke: Stroke = "thin") -> None:
        """Draw a horizontal line across the chart."""
        self.marks.append(Line([(0, self.y.clamped(y)), (1, self.y.clamped(y))], ink, stroke))

    def band(self, low: float | None, high: float | None, ink: Ink) -> None:
        """Shade a horizontal band. An end that is None runs to the chart's border."""
        bottom, top = 0 if low is None else self.y.clamped(low), 1 if high is None else self.y.clamped(high)
        self.marks.append(Area([(0, bottom), (1, bottom), (1, top), (0, top)], ink))

    def dot(self, x: float, y: float, ink: Ink, shape: Shape = "dot", tip: str = "") -> None:
        """Draw a marker. A value beyond the vertical axis becomes an arrowhead at the border."""
        height = self.y.position(y)
        shape = "above" if height > 1 else "below" if height < 0 else shape
        self.marks.append(Marker(self.point(x, y), ink, shape, tip))
