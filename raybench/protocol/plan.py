"""Which knobs each arm of a comparison searches, and which it takes from the other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from raybench.plugins.description import Arm, TrackDescription
from raybench.plugins.space import COUNTS, RATES, Axis

Space = dict[str, Axis]

CAN_DECAY = frozenset({"loss", "gradients", "step", "optimizer"})
"""The hooks in which an idea can shrink the weights."""


class Length(NamedTuple):
    """The knob that sets how long a run trains, and the baseline's value of it unless its config has one."""

    knob: str
    value: float | None


class Rung(NamedTuple):
    """A comparison's place on a ladder, whose rungs follow each other in the sweep from the smallest."""

    knob: str
    value: float
    track: str
    """The name of the track without the rung."""
    first: int
    """The position in the sweep of the ladder's first rung."""


class Part(NamedTuple):
    """A part of a stack, with the arm that lacks it and the plan that this arm would have as an idea."""

    name: str
    rest: Arm
    rest_plan: "Plan"
    may_decay: bool = False
    """Whether the part may shrink the weights by itself."""


@dataclass(frozen=True)
class Plan:
    """The spaces that the two arms search, and the facts about them that the protocol needs."""

    baseline: Space
    idea: Space
    inherited: tuple[str, ...] = ()
    """The knobs that the idea takes from the baseline's best config."""
    lower_is_better: bool = True
    fixed_test_set: bool = False
    descends: bool = True
    """Whether both arms go through the gradient loop, so that their step sizes can be matched."""
    may_decay: bool = False
    """Whether an arm may shrink the weights by itself, as the baseline's tuned decay could have done."""
    length: Length | None = None
    """This is set if the idea's speed-up is to be measured."""
    rung: Rung | None = None
    parts: tuple[Part, ...] = ()
    """The idea's parts, if each one's contribution is to be measured."""

    @property
    def idea_knobs(self) -> Space:
        """The knobs that the idea inherits, and then its own."""
        return {**{knob: self.baseline[knob] for knob in self.inherited}, **self.idea}

    @property
    def rests(self) -> tuple[Arm, ...]:
        return tuple(part.rest for part in self.parts)


@dataclass(frozen=True)
class Grids:
    """The grids given for one sweep, which replace those in the source."""

    both: Space = field(default_factory=dict)
    baseline: Space = field(default_factory=dict)
    idea: Space = field(default_factory=dict)


def make_plan(
    track: TrackDescription, baseline: Arm, idea: Arm, grids: Grids, *, rivals: bool = False
) -> Plan:
    """Decide which knobs each arm searches. Unless the arms are `rivals`, the idea builds on the baseline."""
    own = idea if rivals else Arm(idea.name, idea.parts[: len(idea.parts) - len(baseline.parts)])
    # An arm's own knob is left to it, even where the track has an attribute of that name.
    free = {"steps", *track.knobs} - {*baseline.space, *idea.space}
    standard = (*RATES, *COUNTS, *free, *["steps"] * bool(track.steps))
    common = {**track.grid, **_among(grids.both, (*track.grid, *standard))}

    def space_of(arm: Arm) -> Space:
        declared = {**(common if arm.descends else _among(common, tuple(track.knobs))), **arm.space}
        return {**declared, **_among(grids.both, declared)}

    baseline_space, idea_space = space_of(baseline), space_of(idea)
    searched = {"lr", *own.space, *grids.idea}
    if "optimizer" in own.hooks or (rivals and "optimizer" in baseline.hooks):
        searched.add("weight_decay")
    if rivals:
        searched |= baseline.space.keys()
    inherited = tuple(knob for knob in idea_space if knob in baseline_space and knob not in searched)
    idea_space = {knob: axis for knob, axis in idea_space.items() if knob not in inherited}
    baseline_space |= _applicable(grids.baseline, baseline, baseline_space, standard)
    tunes_decay = "weight_decay" in baseline_space and len(baseline_space["weight_decay"].values) != 1
    return Plan(
        baseline=baseline_space,
        idea={**idea_space, **_applicable(grids.idea, idea, space_of(idea), standard)},
        inherited=inherited,
        lower_is_better=track.lower_is_better,
        fixed_test_set=track.sampling == "fixed",
        descends=baseline.descends and idea.descends,
        may_decay=tunes_decay and bool(CAN_DECAY & (own.hooks | baseline.hooks if rivals else own.hooks)),
    )


def _applicable(grids: Space, arm: Arm, declared: Space, standard: tuple[str, ...]) -> Space:
    return _among(grids, (*declared, *(standard if arm.descends else ())))


def _among(grids: Mapping[str, Axis], knobs: tuple[str, ...] | Space) -> Space:
    return {knob: axis for knob, axis in grids.items() if knob in knobs}
