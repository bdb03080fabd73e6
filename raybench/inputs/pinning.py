"""Makes part of a track what both arms must share: the knobs that reach its data, and its runs' processes."""

from dataclasses import replace

from raybench.errors import InputError
from raybench.ids import digest
from raybench.inputs.options import Options
from raybench.plugins.description import Arm, TrackDescription
from raybench.plugins.space import Axis, is_number
from raybench.protocol.plan import Plan


def pinned(track: TrackDescription, baseline: Arm, idea: Arm, plan: Plan) -> TrackDescription:
    """Return the track with the values that the plan gives to its data knobs.

    With other values than its defaults it is another task, so it gets an id and a name of its own.
    """
    own = {*baseline.space, *idea.space} - track.claimed_knobs
    spaces = (plan.baseline, plan.idea_knobs)
    for space in spaces:
        if "steps" in space.keys() - own:
            _check_steps(space["steps"])
    values = {}
    for knob in sorted(set(track.data_knobs) - own):
        default = Axis("grid", (track.knobs[knob],))
        first, second = (space.get(knob, default).values for space in spaces)
        if len(first) != 1 or first != second:
            raise InputError(
                f"The data or the metric of {track.name} depends on {knob}, so two values are two tasks.",
                f"Give both arms one value, as in --grid {knob}=VALUE, or compare along it with --across.",
            )
        if repr(first) != repr(default.values):
            values[knob] = first[0]
    if not values:
        return track
    return replace(
        track,
        name=f"{track.name}({', '.join(f'{knob}={value}' for knob, value in values.items())})",
        training_hash=digest(track.training_hash, values),
        pinned=values,
    )


def sized(track: TrackDescription, options: Options) -> TrackDescription:
    """Return the track with the ranks and threads of its runs. Both change rounding, and so its id."""
    ranks = options.ranks or max(1, int(options.gpus_per_trial or 1))
    threads = max(1, (options.cpus_per_trial or 1) // ranks)
    if ranks == threads == 1:
        return track
    identity = digest(track.training_hash, ranks, threads)
    return replace(track, training_hash=identity, ranks=ranks, threads=threads if threads > 1 else None)


def _check_steps(axis: Axis) -> None:
    counts = (axis.low,) if axis.scale == "integer" else axis.values
    if not counts or not all(is_number(count) and count >= 1 and count == int(count) for count in counts):
        raise InputError(
            "`steps` is a run's budget, but it is not a count.", "Give whole numbers of 1 or more."
        )
