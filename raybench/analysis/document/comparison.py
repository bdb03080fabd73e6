"""The part of a document that holds the comparison's statistics."""

import math

from pydantic import Field

from raybench.analysis.document.scaling import SpeedupReport
from raybench.analysis.fields import Bool, Float, Int, Interval, JsonModel, KnobValues, SeedLabel, Str
from raybench.protocol.outcome import Role


class Divergences(JsonModel):
    """The number of seeds on which each arm diverged."""

    baseline: Int | None = None
    idea: Int | None = None


class WorstSeed(JsonModel):
    """The pair that is least favourable to the idea. `diff` is None if a run of it diverged."""

    seed: SeedLabel | None = None
    diff: Float | None = None


class SeedsNeeded(JsonModel):
    """The number of seeds that finds `effect` 80% of the time. It is None if no number would do."""

    effect: Float | None = None
    seeds: Int | None = None


class UnpairedStatistics(JsonModel):
    """The terms of Student's t-test. `sd` is the noise of one run, and `error` that of the change."""

    n_baseline: Int = 0
    n_idea: Int = 0
    sd: Float | None = None
    error: Float | None = None
    freedom: Int | None = None


class PlainStatistics(JsonModel):
    """The statistics that follow from the scores alone, whatever else was tested."""

    n_pairs: Int | None = None
    per_seed_diffs: list[Float | None] = []
    delta_mean: Float | None = None
    delta_rel_pct: Float | None = None
    idea_wins: Int | None = None
    failures: Divergences = Field(default_factory=Divergences)
    p_value: Float | None = None
    p_exact: Float | None = None
    ci95: Interval = [None, None]
    mde: Float | None = None
    mde_rel_pct: Float | None = None
    mde80: Float | None = None
    test_set_error: Float | None = None
    generator_seed: Int | None = None
    worst_seed: WorstSeed | None = None
    failure_rate_bound: Float | None = None
    unpaired: UnpairedStatistics | None = None

    def runs(self, role: Role) -> int:
        """Return the number of an arm's runs that were tested."""
        if self.unpaired:
            return self.unpaired.n_baseline if role == "baseline" else self.unpaired.n_idea
        return self.n_pairs or 0

    @property
    def idea_diverges_more(self) -> bool:
        """Whether the idea diverged more often than the baseline, which rules out a win."""
        idea, baseline = self.failures.idea or 0, self.failures.baseline or 0
        return idea * self.runs("baseline") > baseline * self.runs("idea")


class AdjustedStatistics(JsonModel):
    """The statistics that a verdict rests on, adjusted for the looks and for the other comparisons."""

    p_adjusted: Float | None = None
    ci_adjusted: Interval = [None, None]
    alpha_adjusted: Float | None = None
    mde80_adjusted: Float | None = None
    comparisons: Int | None = None
    claim: Str | None = None
    margin: Float | None = None
    verdict: Str | None = None
    system_worked: Bool = False
    seeds_needed: SeedsNeeded | None = None


class CrossCheckReport(JsonModel):
    """The losing arm's second test, at another config. `kind` says how that config was chosen."""

    loser: Str = ""
    cfg: KnobValues = {}
    p_value: Float = 1.0
    kind: Str | None = None


class LookReport(JsonModel):
    """One test of the comparison, on its first `n_seeds` seeds."""

    n_seeds: Int = 0
    weight: Float = 1.0
    p_direct: Float = 1.0
    p: Float = 1.0
    cross_check: CrossCheckReport | None = None
    n_baseline: Int | None = None
    """The number of the baseline's runs, if the test is unpaired."""
    cut_short: Bool = False

    @property
    def p_weighted(self) -> float:
        """The p-value over the weight. A look with no weight makes no claim."""
        return self.p / self.weight if self.weight else math.inf


class ComparisonReport(AdjustedStatistics, PlainStatistics):
    """The plain and the adjusted statistics, followed by the protocol's way to the verdict."""

    looks: list[LookReport] = []
    stop: Str | None = None
    step_size_only: Bool = False
    tuning_luck: Bool = False
    replication: Int | None = None
    replicated: Bool = False
    earlier_tests: Int = 0
    bank_ideas: Int | None = None
    speedup: SpeedupReport | None = None
