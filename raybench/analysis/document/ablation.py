"""The part of a document that says what each part of a stack contributes."""

from pydantic import Field

from raybench.analysis.document.comparison import CrossCheckReport
from raybench.analysis.fields import Float, Int, Interval, JsonModel, KnobValues, Str


class ChangeReport(JsonModel):
    """A difference of mean test scores in the metric's units, with its plain 95% interval."""

    delta_mean: Float | None = None
    ci95: Interval = [None, None]


class PartReport(ChangeReport):
    """One part's contribution: the whole stack minus the stack that is tuned anew without that part."""

    name: Str = ""
    verdict: Str = ""
    reason: Str | None = None
    """Why the part was not judged, or why a difference is not claimed."""
    ci_adjusted: Interval = [None, None]
    p_adjusted: Float | None = None
    without: Str = ""
    """The name of the arm that lacks the part. The remaining fields describe that arm."""
    best_cfg: KnobValues | None = None
    configs: Int = 0
    per_seed: list[Float | None] = []
    cross_check: CrossCheckReport | None = None


class AblationReport(JsonModel):
    """What each part of a stack contributes, and whether the contributions add up to the stack's change."""

    summary: Str = ""
    parts: list[PartReport] = []
    margin: Float | None = None
    """A part whose adjusted interval lies within this of zero has no effect."""
    total: ChangeReport = Field(default_factory=ChangeReport)
    interaction: ChangeReport = Field(default_factory=ChangeReport)
    """The stack's change minus the sum of the contributions."""
    adds_up: Str = "not known"
    interaction_margin: Float | None = None
    seeds: list[Int] = []
    baseline_mean: Float | None = None
    baseline_per_seed: list[Float | None] = []
    stack_per_seed: list[Float | None] = []
