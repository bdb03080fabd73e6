"""The work that the driver hands to an isolated process, and what comes back. Plain data: no torch."""

from dataclasses import dataclass, field
from typing import Literal

from raybench.errors import Fault, RaybenchError
from raybench.plugins.description import Arm, Footprint, IdeaDescription, Plugin, TrackDescription
from raybench.plugins.space import Config

REFERENCE = "reference"
"""The kernel name of the reference loop. Every other kernel is a form of lanes."""


Engine = Literal["auto", "reference"]
KeptWeights = bool | Literal["trained"]
"""Whether a run's result carries its weights, or only those that are not frozen."""


@dataclass(frozen=True)
class RunSpec:
    run_id: str
    config: Config
    seed: int


@dataclass(frozen=True)
class Describe:
    """Import a file and describe the tracks and ideas that it defines."""

    path: str
    cwd: str = ""
    """Where else to look for the modules that it imports."""


@dataclass(frozen=True)
class Described:
    ideas: tuple[IdeaDescription, ...]
    tracks: tuple[TrackDescription, ...]
    footprint: Footprint = field(default_factory=Footprint)


@dataclass(frozen=True)
class TrackJob:
    track: TrackDescription
    device: str
    """This is `cpu` or `cuda`. The process sees only the GPU that it may use."""
    sweep_began: float | None = field(default=None, kw_only=True)
    """A file written after this time is the output of a run, and not data that it had to declare."""
    counted: bool = field(default=False, kw_only=True)
    """Whether a budget counts each start of it. If its worker is lost, it then ends as `Cancelled`."""


@dataclass(frozen=True)
class Check(TrackJob):
    """Run an arm's self-check, see that it fits the track, and find the kernels that it has earned."""

    arm: Arm
    configs: tuple[Config, ...]
    """A few from its grid, which between them hold each value of each of its own knobs where they can."""
    engine: Engine
    spare_configs: tuple[Config, ...] = ()
    """These are tried if all of `configs` raise, so that a few invalid configs do not fail the arm."""
    has_compiler: bool | None = None
    """Whether the sweep uses the native kernel of lanes on a CPU. None leaves that to the machine."""


@dataclass(frozen=True)
class Checked:
    status: Literal["ok", "self_check_failed", "unfit"]
    message: str = ""
    """Why it failed or does not fit; for an arm that is fine, why it got no lanes, with the line at fault."""
    kernels: tuple[str, ...] = (REFERENCE,)
    """Best first, and the reference loop last."""
    lanes: int = 1
    """How many runs a pack of lanes should hold."""
    seconds: float = 0.0
    """A rough time for one run in the reference loop."""
    fixed_test_set: bool = False
    """Whether two seeds gave the same test split, whatever the track declares."""
    patched: tuple[str, ...] = ()
    """What the track or the arm replaced in torch or in raybench."""
    hides_schedule: bool = False
    """Whether the track has a schedule, which the arm's `lr_scale` does not use."""


@dataclass(frozen=True)
class SmokeRun(TrackJob):
    """Train the start of a run for each config, to see what the arm does."""

    arm: Arm
    configs: tuple[Config, ...]
    share: float
    """The part of a run's steps to take."""
    most_seeds: int = 1
    """How many seeds a trainer may be given to show that the seed changes its score."""
    rehearse: bool = False
    """Whether to try the rest of a run too: an epoch's end, the last steps, the scoring and the probes."""


@dataclass(frozen=True)
class SmokeResult:
    outcomes: tuple[str | None, ...]
    """For each config, a hash of what the trained model predicts; None if it diverged."""
    steps: int | None
    seconds: float | None = None
    """The time of a whole run, for an arm whose check does not measure it."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckpointPlan:
    """Where and how often the runs of a pack are saved."""

    folder: str
    """Each run's latest checkpoint lies here under the run's id. A run that finds one resumes from it."""
    seconds: float
    may_stretch: bool = False
    """Whether the interval may grow if saving is slow."""


@dataclass(frozen=True)
class Train(TrackJob):
    """Train a pack: runs of one arm on one kernel."""

    arm: Arm
    kernel: str
    phase: Literal["tune", "confirm"]
    score_test: bool
    runs: tuple[RunSpec, ...]
    keep_weights: KeptWeights = False
    after_failure: "Failure | None" = None
    """If this is the second attempt at a single run, the failure of the first."""
    checkpoints: CheckpointPlan | None = None
    probes: "tuple[Measure, ...]" = ()
    """For a single run, the probes that are to look at its trained model, which saves them a replay."""


@dataclass(frozen=True)
class RunResult:
    run_id: str
    status: Literal["ok", "diverged"]
    val_metric: float | None
    test_metric: float | None
    test_blocks: list[float] | None
    """The test metric in each of the blocks that `stats.blocks` cuts."""
    steps: int | None
    """None for a trainer, as is all else that only raybench's own loop can count."""
    examples: int | None
    backward_passes: int | None
    parameters: int | None
    model: str
    """The class of the model that was trained."""
    model_shape: str
    """A hash of its parameters' shapes."""
    update_norm: float | None
    """The mean length of a step's change to the parameters."""
    weight_norm: float | None
    """The length of the parameters after the last step."""
    read_validation: bool | None
    seconds: float
    curves: dict[str, tuple[list[int], list[float]]] = field(default_factory=dict)
    """Steps and values, by name: `train_loss`, `val_metric` and whatever the idea logged."""
    weights: bytes | None = None
    """The predictor's `state_dict`, as `torch.save` writes it, if it is to be kept."""
    trained_examples: int | None = None
    """Those of the `examples` that were trained on, and not only looked at."""
    flops: int | None = None
    """The run's arithmetic. The reference loop counts it on only some seeds."""
    trainable_parameters: int | None = None
    reads_other_rows: bool | None = None
    """Whether a held-out row's prediction depends on other rows. This is checked with the test split."""
    data_sources: list[str] | None = None
    """The track's functions and attributes from which a hook took labelled data."""
    reseeded: list[str] | None = None
    """The calls whose seeds were varied in a script, or None if no Python of its loaded the hooks."""
    metrics: dict[str, float] | None = None
    """The further metrics by name, on the split that the run is judged on."""
    probed: "tuple[Measured, ...]" = ()
    """What each of the job's `probes` found, or nothing if they could not be run."""


@dataclass(frozen=True)
class Progress:
    """How far a run that is still training has come."""

    run_id: str
    step: int
    steps: int | None
    """The planned number of steps, if it is known."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class RunOutput:
    """More of what a script's run has printed."""

    run_id: str
    text: str


@dataclass(frozen=True)
class CheckpointNews:
    """Says that a run was saved or resumed at a step, or what kept it from that."""

    run_id: str
    kind: Literal["saved", "resumed", "problem"]
    step: int
    message: str = ""
    """For a problem, a sentence that lacks its subject, which is the arm."""


@dataclass(frozen=True)
class Trained:
    """Says that a pack is complete. Its runs' results were sent before, each as it ended."""


@dataclass(frozen=True)
class Cancelled:
    """Says that the sweep dropped or stopped a job, or that a `counted` job lost its worker."""


@dataclass(frozen=True)
class LanesRefused:
    """A pack met code that lanes cannot be trusted with, so its arm must take the reference loop."""

    reason: str


@dataclass(frozen=True)
class Measure(TrackJob):
    """Replay runs of `arm` in the reference loop with the probes of `probes_of` attached."""

    arm: Arm
    probes_of: Arm
    probe_config: Config
    """The idea's frozen config, whose knobs a probe can read on the baseline too."""
    runs: tuple[RunSpec, ...]


@dataclass(frozen=True)
class Measurement:
    run_id: str
    prediction: str
    status: Literal["ok", "not_applicable", "not_finite", "error"]
    value: float | None = None
    message: str = ""
    flaw: Literal["cannot_fail", "own_log"] | None = None
    """Why the value is no evidence, where that shows in one run."""
    val_metric: float | None = None
    """The validation metric of the replay that was probed."""


@dataclass(frozen=True)
class Measured:
    measurements: tuple[Measurement, ...]


@dataclass(frozen=True)
class Yardsticks(TrackJob):
    """Score a constant predictor and a linear model on each seed's test split."""

    seeds: tuple[int, ...]


@dataclass(frozen=True)
class YardstickScores:
    constant: tuple[float | None, ...]
    linear: tuple[float | None, ...]


@dataclass(frozen=True)
class Failure:
    """A job that gave no result."""

    kind: Literal["input", "unfit", "error", "timeout", "crash", "out_of_memory"]
    message: str
    detail: str = ""
    """The traceback, or for a mistake in the input its fix."""
    run_id: str | None = None
    """In a pack, the first run that had not ended."""
    fault: Fault = field(default_factory=Fault)

    @classmethod
    def of_mistake(cls, error: RaybenchError) -> "Failure":
        """Return the failure that stands for a mistake in the input."""
        return cls("input", error.cause, error.fix, fault=error.fault)


Job = Describe | Check | SmokeRun | Train | Measure | Yardsticks
Result = (
    Described
    | Checked
    | SmokeResult
    | Trained
    | LanesRefused
    | Measured
    | YardstickScores
    | Failure
    | Cancelled
)
"""The last thing that a job sends."""
RunEvent = Progress | RunOutput | CheckpointNews | RunResult
"""What a pack sends while it trains."""


def plugins_of(job: Job) -> list[Plugin]:
    """Return the track and the ideas that a job imports."""
    plugins: list[Plugin] = [job.track] if isinstance(job, TrackJob) else []
    if isinstance(job, Check | SmokeRun | Train | Measure):
        plugins += job.arm.parts
    if isinstance(job, Measure):
        plugins += job.probes_of.parts
    if isinstance(job, Train):
        plugins += [part for probes in job.probes for part in probes.probes_of.parts if part not in plugins]
    return plugins


def job_label(job: Job) -> str:
    """Describe a job in a few words, for the log."""
    if isinstance(job, Describe):
        return f"describe {job.path}"
    action = job.phase if isinstance(job, Train) else type(job).__name__.lower()
    runs = f", {len(job.runs)} runs" if isinstance(job, Train | Measure) else ""
    return f"{action} {'' if isinstance(job, Yardsticks) else job.arm.name + ' '}on {job.track.name}{runs}"


def runs_script(job: Job) -> bool:
    """Return whether a job checks or runs a script, for which raybench itself needs no torch."""
    return isinstance(job, Check | SmokeRun | Train) and job.arm.is_script


def uses_lanes(job: Job) -> bool:
    """Return whether a job qualifies an arm for lanes, or trains in them."""
    if isinstance(job, Check):
        return job.engine == "auto" and not (job.arm.trainer or job.track.threads or job.track.ranks > 1)
    return isinstance(job, Train) and job.kernel != REFERENCE
