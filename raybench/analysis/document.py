"""The verdict document: the typed form of the JSON report on one idea and track.

The fields are the JSON's keys, in its order, and `docs/json.md` says what each means. To add a key, add a
field with a default, so that older documents still read.
"""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from raybench.analysis.fields import Bool, Float, Int, Interval, Json, JsonModel, KnobValues, SeedLabel, Str
from raybench.plugins.space import canonical
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.rules import RULES, ProtocolName, Rules

NOT_JUDGED = "not judged"
DIRECTIONS = {True: "lower is better", False: "higher is better"}
BENCH_VERSIONS: dict[ProtocolName, int] = {"v1": 1, "default": 2}


class Costs(JsonModel):
    """What one run of an arm takes on average, or the ratio of two arms' costs. None is not known."""

    steps: Float | None = None
    examples: Float | None = None
    backward_passes: Float | None = None
    parameters: Float | None = None
    seconds: Float | None = None
    flops: Float | None = None
    trained_examples: Float | None = None
    trainable_parameters: Float | None = None

    def amounts(self) -> dict[str, float | None]:
        """Return each cost by its name."""
        return {name: getattr(self, name) for name in Costs.model_fields}


class ScoreSummary(JsonModel):
    """An arm's test scores. A diverged seed's score is None; `n` counts it, and the mean leaves it out."""

    mean: Float | None = None
    std: Float | None = None
    n: Int | None = None
    per_seed: list[Float | None] = []


class TunedConfig(JsonModel):
    """One config that an arm tried, and its scores on the tuning seeds."""

    cfg: KnobValues = {}
    mean: Float | None = None
    failures: Int | None = None
    per_seed: list[Float | None] = []
    error: Str | None = None
    """Why the config could not be trained. A config that only diverged has no error."""


class ArmReport(JsonModel):
    """How one arm was tuned and trained."""

    name: Str | None = None
    arm_id: Str | None = None
    hooks: list[Str] = []
    reads_files: Bool | None = None
    patched: list[Str] = []
    best_cfg: KnobValues | None = None
    sweep: list[TunedConfig] = []
    edges: list[Str] = []
    sampled_from: Int | None = None
    val_per_seed: list[Float | None] = []
    run_ids: list[Str] = []
    test_blocks: list[Float | None] | None = None
    cost: Costs = Field(default_factory=Costs)
    update_norm: Float | None = None
    model: Str | None = None
    model_shape: Str | None = None
    engine: Str | None = None
    kernel: Str | None = None
    device: Str | None = None
    engine_reason: Str | None = None
    read_validation: Bool | None = None
    reads_other_rows: Bool | None = None
    data_sources: list[Str] = []
    hides_schedule: Bool | None = None

    @property
    def lost_configs(self) -> list[TunedConfig]:
        """The configs that raised, crashed, timed out or ran out of memory while tuning."""
        return [tried for tried in self.sweep if tried.error is not None]


class BaselineReport(ArmReport):
    """The baseline's arm, which keeps its test scores under `full`, as protocol v1 did."""

    full: ScoreSummary = Field(default_factory=ScoreSummary)


# pydantic puts the fields of the last base class first.
class IdeaReport(ScoreSummary, ArmReport):
    """The idea's arm, followed by its test scores."""


class Divergences(JsonModel):
    """The number of seeds on which each arm diverged."""

    baseline: Int | None = None
    idea: Int | None = None

    @property
    def idea_has_more(self) -> bool:
        """Whether the idea diverged more often than the baseline, which rules out a win."""
        return (self.idea or 0) > (self.baseline or 0)


class WorstSeed(JsonModel):
    """The pair that is least favourable to the idea. `diff` is None if a run of it diverged."""

    seed: SeedLabel | None = None
    diff: Float | None = None


class SeedsNeeded(JsonModel):
    """The number of seeds that finds `effect` 80% of the time. It is None if no number would do."""

    effect: Float | None = None
    seeds: Int | None = None


class PlainStatistics(JsonModel):
    """The statistics that follow from the paired scores alone, whatever else was tested."""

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


class ComparisonReport(AdjustedStatistics, PlainStatistics):
    """The plain and the adjusted statistics, followed by the protocol's way to the verdict."""

    looks: list[LookReport] = []
    stop: Str | None = None
    step_size_only: Bool = False
    tuning_luck: Bool = False
    replication: Int | None = None
    replicated: Bool = False
    earlier_tests: Int = 0


class PredictionReport(JsonModel):
    """One prediction of the idea, with its status and both arms' measured value on each seed."""

    name: Str = ""
    kind: Str = ""
    low: Float | None = None
    high: Float | None = None
    sign: Int = 0
    status: Str = ""
    baseline_status: Str = ""
    detail: Str = ""
    idea: list[Float | None] = []
    baseline: list[Float | None] = []
    flaw: Str | None = None
    """Why it is no evidence for the mechanism, even if it is confirmed."""

    def measured(self, role: Role) -> list[float | None]:
        """Return one arm's values."""
        return self.baseline if role == "baseline" else self.idea


class WithdrawnPrediction(JsonModel):
    """A prediction that the sweep `sweep_id` refuted, and that has since been deleted or rewritten."""

    name: Str = ""
    kind: Str = ""
    detail: Str = ""
    sweep_id: Str | None = None
    stands: Bool = False
    """Whether it was deleted from code that is otherwise the same, so that the signature stays refuted."""


class SignatureReport(JsonModel):
    """The idea's predictions about its own mechanism, and whether they held."""

    status: Str = "undeclared"
    confirmed: Bool = False
    seeds: list[Int] = []
    predictions: list[PredictionReport] = []
    withdrawn: list[WithdrawnPrediction] = []

    @property
    def stated(self) -> Any:
        """The free-form signature of a report made elsewhere. A sweep's own document has no such key."""
        return (self.model_extra or {}).get("stated")


class YardstickReport(JsonModel):
    """The mean test scores of two trivial models on the track."""

    constant: Float | None = None
    linear: Float | None = None


class ScriptReport(JsonModel):
    """What is particular to a comparison of two versions of a script."""

    command: Str = ""
    diff: Str = ""
    protected_changed: list[Str] = []
    seeding: Str = ""
    reseeded: list[Str] = []


class BenchReport(JsonModel):
    """The measured part of a document: the track, both arms, their comparison and the signature."""

    bench_version: Int | None = None
    sweep_id: Str | None = None
    comparison_id: Str | None = None
    track: Str | None = None
    track_id: Str | None = None
    model: Str | None = None
    metric: Str | None = None
    metric_direction: Str | None = None
    sampling: Str | None = None
    n_seeds: Int | None = None
    seeds: list[Int] = []
    tuning_seeds: list[Int] = []
    tuned_on: Str | None = None
    yardsticks: YardstickReport = Field(default_factory=YardstickReport)
    allowed: list[Str] = []
    baseline: BaselineReport = Field(default_factory=BaselineReport)
    idea: IdeaReport = Field(default_factory=IdeaReport)
    comparison: ComparisonReport = Field(default_factory=ComparisonReport)
    cost_ratio: Costs = Field(default_factory=Costs)
    mechanism_signature: SignatureReport = Field(default_factory=SignatureReport)
    script: ScriptReport | None = None

    def arm(self, role: Role) -> ArmReport:
        """Return the baseline's arm or the idea's."""
        return self.baseline if role == "baseline" else self.idea

    def scores(self, role: Role) -> ScoreSummary:
        """Return an arm's test scores, which the two arms keep in different places."""
        return self.baseline.full if role == "baseline" else self.idea

    @property
    def lower_is_better(self) -> bool | None:
        """The metric's direction, or None if the track did not load."""
        return None if self.metric_direction is None else self.metric_direction == DIRECTIONS[True]

    @property
    def protocol(self) -> ProtocolName:
        """The protocol that `bench_version` stands for."""
        named = (name for name, version in BENCH_VERSIONS.items() if version == self.bench_version)
        return next(named, "default")

    @property
    def rules(self) -> Rules:
        """The rules of that protocol."""
        return RULES[self.protocol]


class Finding(JsonModel):
    """Something about a comparison that its p-value does not show."""

    code: Str = ""
    severity: Str = ""
    message: Str = ""


class UncheckedFinding(JsonModel):
    """A finding that could be neither raised nor ruled out, because the facts for it are missing."""

    code: Str = ""
    reason: Str = ""


class MetricSentences(JsonModel):
    """One sentence on each part of the comparison."""

    baseline: Str = ""
    idea: Str = ""
    comparison: Str = ""
    cost: Str = ""
    mechanism: Str = ""


class FailureReport(JsonModel):
    """The reason that an idea was not judged. `detail` is a traceback or a fix."""

    stage: Str = ""
    kind: Str = ""
    message: Str = ""
    detail: Str = ""


class Document(JsonModel):
    """The report on one idea and track. With no arguments it has every key, and is `not judged`."""

    idea: Str | None = None
    description: Str = ""
    practical_verdict: Str = NOT_JUDGED
    verdict: Str = ""
    summary: Str = ""
    findings: list[Finding] = []
    worked: Bool = False
    system_verdict: Str = "failed"
    system_judged: Bool = False
    mechanism_ok: Int = 0
    metrics: MetricSentences = Field(default_factory=MetricSentences)
    limitations: Str = ""
    unchecked: list[UncheckedFinding] = []
    how_to_run: Str = ""
    files: list[Str] = []
    failure: FailureReport | None = None
    bench_report: BenchReport = Field(default_factory=BenchReport)

    @property
    def blocking(self) -> list[str]:
        """The codes of the blocking findings."""
        return blocking_codes(self.findings)

    def derive_verdict_fields(self) -> None:
        """Set the four fields that follow from the verdict, the signature and the findings."""
        helps = self.practical_verdict == "helps"
        signature = self.bench_report.mechanism_signature.status
        self.worked = helps and not self.blocking and signature != "refuted"
        self.system_verdict = "worked" if helps else "failed"
        self.system_judged = self.practical_verdict != NOT_JUDGED
        self.mechanism_ok = int(signature == "confirmed")


def blocking_codes(findings: Iterable[Finding]) -> list[str]:
    """Return the codes of those findings that are blocking."""
    return [finding.code for finding in findings if finding.severity == "blocking"]


def read_documents(documents: Iterable[Document | Json]) -> list[Document]:
    """Return the typed form of each document. One that is typed already is returned as it is."""
    return [Document.model_validate(document) for document in documents]


def verdict_row(document: Document, *, imported: bool = False) -> dict[str, Any]:
    """Return the document's row for the lake's `verdicts` table."""
    report = document.bench_report
    comparison = report.comparison
    row = {
        "comparison_id": report.comparison_id,
        "track": report.track,
        "track_id": report.track_id,
        "sampling": report.sampling,
        "n_seeds": report.n_seeds,
        "idea": document.idea,
        "baseline": report.baseline.name,
        "metric": report.metric,
        "lower_is_better": report.lower_is_better,
        "protocol": report.protocol,
        "imported": imported,
        "verdict": document.practical_verdict,
        "replication": comparison.replication,
        "replicated": comparison.replicated,
        "comparisons": comparison.comparisons,
        "delta_mean": comparison.delta_mean,
        "ci_low": comparison.ci95[0],
        "ci_high": comparison.ci95[1],
        "p_value": comparison.p_value,
        "p_adjusted": comparison.p_adjusted,
        "mde80": comparison.mde80,
        "time_ratio": report.cost_ratio.seconds,
        "signature": report.mechanism_signature.status,
        "findings": [finding.code for finding in document.findings],
        "blocked": bool(document.blocking),
        "document": json.dumps(document.as_json(), allow_nan=False),
    }
    for role in ROLES:
        arm = report.arm(role)
        row[f"{role}_id"] = arm.arm_id
        row[f"{role}_config"] = None if arm.best_cfg is None else canonical(arm.best_cfg)
        row[f"{role}_run_ids"] = arm.run_ids
        row[f"{role}_mean"] = report.scores(role).mean
    return row
