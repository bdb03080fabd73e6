"""The part of a document that says how each arm was tuned and trained."""

from pydantic import Field

from raybench.analysis.fields import Bool, Float, Int, JsonModel, KnobValues, Str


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
