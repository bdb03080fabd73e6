"""The part of a document that compares the arms on metrics that do not decide."""

from raybench.analysis.fields import Bool, Float, Int, Interval, JsonModel, Str


class FurtherMetric(JsonModel):
    """A secondary metric of the runs that the verdict rests on. Its direction is not known."""

    name: Str = ""
    secondary: Bool = True
    baseline_mean: Float | None = None
    idea_mean: Float | None = None
    delta_mean: Float | None = None
    ci95: Interval = [None, None]
    """This allows for the verdict's looks."""
    ci_adjusted: Interval = [None, None]
    """This allows for the number of further metrics too."""
    n_runs: Int = 0
    """The idea's runs that count. One that gave no finite value is left out, with its pair."""

    @property
    def shift(self) -> str:
        """`higher` or `lower` if the adjusted interval shows the idea's values to be so."""
        low, high = self.ci_adjusted
        return "higher" if (low or 0) > 0 else "lower" if (high or 0) < 0 else "not shown"
