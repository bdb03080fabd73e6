"""Plain descriptions of tracks and ideas: all that the driver knows of them, since it never imports one."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from raybench import ids
from raybench.plugins.space import Axis

BASELINE = "baseline"

Sampling = Literal["fresh", "resplit", "fixed"]
PredictionKind = Literal["bound", "monotone", "invariant", "match", "trend", "contrast"]


SCRIPT = "<script>"
"""The class name in the `Code` of a script's arm."""


@dataclass(frozen=True)
class Source:
    """One Python file as it stood when the sweep began."""

    path: str
    text: str


class Release(NamedTuple):
    """The distribution that provides a package. The version is empty if the package has no metadata."""

    distribution: str
    version: str


@dataclass(frozen=True)
class Dependencies:
    """The environment variables and the packages that a plug-in's hashes cover."""

    variables: frozenset[str]
    """These are the names that it may read. A `*` stands for any ending."""
    imports: frozenset[str]
    """These are the top-level modules that its file may import."""
    releases: dict[str, Release | None]
    """Each package that it imports has this release where the sweep began, or None if it is missing."""
    ignored: tuple[str, ...]
    """The user has left these variables, packages and paths out of the ids."""
    values: dict[str, str] = field(default_factory=dict, repr=False)
    """The variables have these values where the sweep began. They go to the workers, and are never stored."""


@dataclass(frozen=True)
class Footprint:
    """What the description of a file rests on besides its source. It is reused while this is unchanged."""

    variables: frozenset[str] = frozenset()
    fingerprints: dict[str, str] = field(default_factory=dict)
    """There is one for each of the variables that was set."""
    stamps: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """These are the sizes and times of the files read at import, of scripts, and of packages' files."""


@dataclass(frozen=True)
class Code:
    """A snapshot from which any process can rebuild a plug-in's class."""

    main: Source
    class_name: str
    modules: dict[str, Source]
    """The local modules it imports, by import name."""
    folder: str
    """Where `files` lie and what `__file__` points into. A worker on another machine swaps in its copy."""
    files: dict[str, str] = field(default_factory=dict)
    """The hash of each data file that it declares, by path relative to `folder`."""
    dependencies: Dependencies | None = None
    """This is None for code that raybench did not describe by importing it, whose reads are not checked."""


@dataclass(frozen=True)
class PredictionDescription:
    """What a prediction says about the one number that its probe gives for each run.

    bound, monotone, invariant: it holds on a run when `low <= value <= high`, None being no limit.
    match: the value is the error of the observation, and `low` and `high` are the tolerance.
    trend: the value is a slope with the predicted `sign`.
    contrast: idea minus baseline has the predicted `sign`.
    """

    name: str
    kind: PredictionKind
    low: float | None = None
    high: float | None = None
    sign: Literal[-1, 0, 1] = 0
    each_step: bool = False
    """Whether its probe watches training, and not only the trained model."""


@dataclass(frozen=True)
class Plugin:
    name: str
    doc: str
    code: Code
    training_hash: str
    """Of the source that can affect training, with the variables and packages that it uses."""
    checks_hash: str
    """Of that, the probes and the self-check."""

    @cached_property
    def id(self) -> str:
        return ids.plugin_id(self.training_hash, self.code.files)


@dataclass(frozen=True)
class TrackDescription(Plugin):
    model_name: str
    metric_name: str
    lower_is_better: bool
    sampling: Sampling | None
    """None for trainers that do not say."""
    epochs: int
    batch_size: int
    grid: dict[str, Axis]
    scope: str = ""
    """What the seeds do and do not cover, where more is known than `sampling` says."""
    warnings: tuple[str, ...] = ()
    """Doubts about its data. They are shown before a sweep, and kept in its verdicts."""
    threads: int | None = None
    """The threads of each process of a run, if they are not the usual one."""
    ranks: int = 1
    """The processes that train each run together."""
    steps: int | None = None
    """The budget, if it is in steps and not in epochs."""
    knobs: dict[str, Any] = field(default_factory=dict)
    """The attributes that a knob of the same name sets, with their defaults."""
    data_knobs: tuple[str, ...] = ()
    """Those of them that the data or the scoring depends on. Each has one value in a comparison."""
    pinned: dict[str, Any] = field(default_factory=dict)
    """The values that this version of the track gives to data knobs, in place of their defaults."""

    @property
    def claimed_knobs(self) -> set[str]:
        """The knobs that reach the track even if an arm declares them too."""
        return {*self.grid, *["steps"] * bool(self.steps)}


@dataclass(frozen=True)
class TrainerDescription:
    """What a trainer says of its task, in place of a track."""

    metric: str
    lower_is_better: bool
    sampling: Sampling | None
    track: str | None
    device: Literal["cpu"] | None = None


@dataclass(frozen=True)
class IdeaDescription(Plugin):
    track: str
    space: dict[str, Axis]
    hooks: tuple[str, ...]
    """The hooks it overrides."""
    chained: tuple[str, ...]
    """Those of them that call `super()`."""
    predictions: tuple[PredictionDescription, ...]
    members: dict[str, str] = field(default_factory=dict)
    """The class that puts each other name on `self`, since stacked ideas share one instance."""
    checks_itself: bool = False
    """Whether it has a `self_check`."""
    trainer: TrainerDescription | None = None
    """Set if it is a function declared with `rb.trainer`, and not a class."""
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Arm:
    """What one side of a comparison trains: a stack of ideas, outermost first. None is the plain baseline."""

    name: str
    parts: tuple[IdeaDescription, ...] = ()

    @cached_property
    def id(self) -> str:
        return ids.arm_id([part.id for part in self.parts])

    @cached_property
    def checks_id(self) -> str:
        return ids.arm_checks_id(self.id, [part.checks_hash for part in self.parts])

    @property
    def doc(self) -> str:
        return " ".join(part.doc for part in self.parts if part.doc)

    @property
    def space(self) -> dict[str, Axis]:
        return {knob: axis for part in reversed(self.parts) for knob, axis in part.space.items()}

    @property
    def tags(self) -> dict[str, str]:
        return {name: value for part in reversed(self.parts) for name, value in part.tags.items()}

    @property
    def hooks(self) -> frozenset[str]:
        return frozenset(hook for part in self.parts for hook in part.hooks)

    @property
    def descends(self) -> bool:
        """Whether it goes through raybench's gradient loop, and so has a learning rate to tune."""
        return "fit" not in self.hooks and not self.trainer

    @property
    def trainer(self) -> TrainerDescription | None:
        return self.parts[0].trainer if self.parts else None

    @property
    def is_script(self) -> bool:
        """Whether it is a version of a script. Such an arm counts as a trainer too."""
        return any(part.code.class_name == SCRIPT for part in self.parts)

    @property
    def predictions(self) -> tuple[PredictionDescription, ...]:
        return tuple(prediction for part in self.parts for prediction in part.predictions)

    @property
    def reads_files(self) -> bool:
        return any(part.code.files for part in self.parts)
