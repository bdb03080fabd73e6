"""The measured part of a document, which is its key `bench_report`."""

from itertools import chain, count, islice

from pydantic import Field

from raybench.analysis.document.ablation import AblationReport
from raybench.analysis.document.arms import ArmReport, BaselineReport, Costs, IdeaReport, ScoreSummary
from raybench.analysis.document.budget import BudgetReport
from raybench.analysis.document.comparison import ComparisonReport
from raybench.analysis.document.further_metrics import FurtherMetric
from raybench.analysis.document.mechanism import SignatureReport
from raybench.analysis.document.over_tracks import OverTracksReport
from raybench.analysis.document.scaling import LadderReport
from raybench.analysis.fields import Bool, Float, Int, JsonModel, KnobValues, Str
from raybench.protocol.outcome import Role
from raybench.protocol.rules import RULES, ProtocolName, Rules

DIRECTIONS = {True: "lower is better", False: "higher is better"}
BENCH_VERSIONS: dict[ProtocolName, int] = {"v1": 1, "default": 2, "lean": 3}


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
    tuned_at: KnobValues = {}
    timed: Bool = False
    budget: BudgetReport | None = None
    ladder: LadderReport | None = None
    over_tracks: OverTracksReport | None = None
    ablation: AblationReport | None = None
    further_metrics: list[FurtherMetric] = []

    def arm(self, role: Role) -> ArmReport:
        """Return the baseline's arm or the idea's."""
        return self.baseline if role == "baseline" else self.idea

    def seeds_of(self, role: Role) -> list[int]:
        """Return the seeds of an arm's test scores. An unpaired baseline's go on from the idea's."""
        runs = len(self.scores(role).per_seed)
        return list(islice(chain(self.seeds, count(max(self.seeds, default=-1) + 1)), runs))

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
