"""Plans `--across` and `--speedup`: a comparison for each rung, and the knob that sets a run's length."""

from collections.abc import Callable
from dataclasses import replace

from raybench import limits
from raybench.errors import InputError, suggest
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.inputs.options import Options
from raybench.plugins.space import COUNTS, is_number
from raybench.protocol.plan import Length, Rung


def plan_scaling(options: Options, plan: Callable[[Options], Planned]) -> Planned:
    """Return the comparisons of a sweep. `plan` gives those of options that have neither flag."""
    knob, value = options.length_knob()
    ladder = options.ladder()
    if knob and value is not None:
        options = _pinned(options, knob, value)
    planned = _rungs(options, plan, *ladder) if ladder else plan(options)
    if not options.speedup:
        return planned
    return [
        replace(entry, plan=replace(entry.plan, length=_length(entry, knob)))
        if isinstance(entry, PlannedComparison)
        else entry
        for entry in planned
    ]


def _pinned(options: Options, knob: str, value: float) -> Options:
    """Return options under which a knob has one value in both arms."""
    return options.model_copy(update={"grid": [*options.grid, f"{knob}={value!r}"]})


def _rungs(options: Options, plan: Callable[[Options], Planned], knob: str, values: list[float]) -> Planned:
    """Put the rungs of each idea and track side by side, from the smallest."""
    try:
        rungs = [plan(_pinned(options, knob, value)) for value in values]
    except InputError as error:
        if knob not in error.cause or "--grid" not in error.cause:
            raise
        raise InputError(error.cause.replace("--grid", "--across"), error.fix) from None
    planned: Planned = []
    for ladder in zip(*rungs, strict=True):
        first = len(planned)
        for value, entry in zip(values, ladder, strict=True):
            if not isinstance(entry, PlannedComparison):
                planned.append(entry)
                break
            planned.append(_as_rung(entry, knob, value, first))
    limits.COMPARISONS.check(len(planned), "The sweep")
    return planned


def _as_rung(entry: PlannedComparison, knob: str, value: float, first: int) -> PlannedComparison:
    track, setting = entry.track, f"{knob}={value!r}"
    # A knob of the data is in the track's name already.
    stem, _, settings = track.name.removesuffix(")").partition("(")
    named = [item.strip() for item in settings.split(",") if item]
    others = [item for item in named if not item.startswith(f"{knob}=")]
    if named == others and knob not in {*entry.plan.baseline, *entry.plan.idea}:
        raise InputError(
            f"--across names {knob!r}, which {entry.idea.name} on {track.name} does not have.",
            "Sweep that idea and track by themselves.",
        )
    name = track.name if named != others else f"{stem}({', '.join([*others, setting])})"
    rung = Rung(knob, value, f"{stem}({', '.join(others)})" if others else stem, first)
    return replace(entry, track=replace(track, name=name), plan=replace(entry.plan, rung=rung))


def _length(entry: PlannedComparison, knob: str | None) -> Length:
    track, space = entry.track, entry.plan.baseline
    defaults = dict(track.knobs)
    if not entry.baseline.trainer:
        in_steps = "steps" in space or (track.steps and "epochs" not in space)
        defaults |= {"steps": track.steps} if track.steps else {"epochs": track.epochs}
        knob = knob or ("steps" if in_steps else "epochs")
    if not knob:
        raise InputError(
            f"--speedup does not know which knob sets how long {entry.baseline.name} trains.",
            "Name it, as in --length steps.",
        )
    values = [*space[knob].values] or [space[knob].low] if knob in space else [defaults.get(knob)]
    if not all(is_number(value) and value is not None and value > 0 for value in values):
        known = [name for name in (*space, *defaults) if name != knob]
        raise InputError(
            f"--length names {knob!r}, but {entry.baseline.name} has no positive number by that name.",
            f"Give its usual value, as in --length {knob}=1000."
            + ("" if knob in COUNTS or not known else f" {suggest(knob, known)}"),
        )
    return Length(knob, None if knob in space else values[0])
