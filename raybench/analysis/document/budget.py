"""The part of a document that says what its sweep was allowed to spend, and what it has spent."""

from raybench.analysis.fields import Float, Int, JsonModel


class BudgetReport(JsonModel):
    """A sweep's limits, and the runs and device hours that it has used, counting every resume."""

    max_runs: Int | None = None
    max_hours: Float | None = None
    runs: Int = 0
    hours: Float = 0.0
    configs: Int | None = None
    """The most configs of each arm, if tuning had to be reduced to fit."""
    tune_seeds: Int | None = None
