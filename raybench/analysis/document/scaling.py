"""The parts of a document that say whether a gain matters: its speed-up, and its trend along a ladder."""

from pydantic import Field

from raybench.analysis.fields import Float, Int, Interval, JsonModel, KnobValues, Str

COST_MEASURES = ("steps", "arithmetic", "time")


class EstimateReport(JsonModel):
    """A value and its 95% interval. None stands for a value that is not known, and for an open end."""

    estimate: Float | None = None
    ci95: Interval = [None, None]


class LengthReport(JsonModel):
    """The tuned baseline at one length. `gain` is the idea's lead over it, in the metric's units."""

    value: Float = 0
    ratio: Float = 1
    cfg: KnobValues = {}
    mean: Float | None = None
    failures: Int = 0
    gain: EstimateReport = Field(default_factory=EstimateReport)
    run_ids: list[Str] = []


class SpeedupReport(EstimateReport):
    """The multiple of its usual length at which the tuned baseline matches the idea.

    `steps`, `arithmetic` and `time` divide what the baseline then takes by what the idea took.
    """

    steps: EstimateReport | None = None
    arithmetic: EstimateReport | None = None
    time: EstimateReport | None = None
    saves: list[Str] = []
    loses: list[Str] = []
    sentence: Str = ""
    knob: Str = ""
    seeds: list[Int] = []
    idea_mean: Float | None = None
    idea_failures: Int = 0
    idea_run_ids: list[Str] = []
    lengths: list[LengthReport] = []
    cut_short: Str | None = None

    def costs(self) -> dict[str, EstimateReport]:
        """Return the speed-up in each measure of cost that is known."""
        return {name: ratio for name in COST_MEASURES if (ratio := getattr(self, name))}


class RungReport(JsonModel):
    """The gain at one rung, in the metric's units and positive if the idea is better."""

    value: Float = 0
    verdict: Str = ""
    baseline_mean: Float | None = None
    gain: EstimateReport = Field(default_factory=EstimateReport)
    gain_pct: EstimateReport = Field(default_factory=EstimateReport)


class LadderReport(JsonModel):
    """A comparison's ladder. The documents of its rungs differ here only in `value`."""

    knob: Str = ""
    value: Float = 0
    track: Str = ""
    shape: Str = "not known"
    sentence: Str = ""
    trend: EstimateReport = Field(default_factory=EstimateReport)
    trend_pct: EstimateReport = Field(default_factory=EstimateReport)
    per: Str = "doubling"
    n_seeds: Int = 0
    rungs: list[RungReport] = []
    cut_short: Str | None = None
