"""Plans `--across` and `--speedup`: a comparison for each rung, and the knob that sets a run's length."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace

from raybench import limits
from raybench.analysis.sentences import shortened
from raybench.errors import InputError, suggest
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.inputs.options import Options, read_values
from raybench.plugins.space import COUNTS, is_number
from raybench.protocol.plan import Length, Rung


def plan_scaling(options: Options, plan: Callable[[Options], Planned]) -> Planned:
    """Return the comparisons of a sweep. `plan` gives those of options that have neither flag."""
    knob = None
    if options.length is not None:
        if not options.speedup:
            raise InputError("--length is for a speed-up, but none is asked for.", "Add --speedup.")
        knob, values = _read("--length", options.length, "--length steps, or --length steps=1000", range(2))
        if values:
            options = _pinned(options, knob, values[0], "--length")
    if options.across is None:
        planned = plan(options)
    else:
        usage = "--across width=32,64,128, with two different numbers or more"
        across, values = _read("--across", options.across, usage, range(2, sys.maxsize))
        limits.RUNGS.check(len(values), "--across")
        if across in options.design().tune_at:
            raise InputError(
                f"--tune-at would tune every rung at the same {across}.",
                "Drop it, or name another knob in it.",
            )
        planned = _rungs(options, plan, across, values)
    if not options.speedup:
        return planned
    return [
        replace(entry, plan=replace(entry.plan, length=_length(entry, knob)))
        if isinstance(entry, PlannedComparison)
        else entry
        for entry in planned
    ]


def _read(flag: str, text: str, usage: str, counts: range) -> tuple[str, list[float]]:
    """Return the knob that a flag names, and its distinct values in rising order."""
    knob, _, listed = (part.strip() for part in text.partition("="))
    values = read_values(listed)
    readable = knob.isidentifier() and all(is_number(value) and math.isfinite(value) for value in values)
    if not readable or len(set(values)) not in counts:
        raise InputError(f"{flag} {shortened(text, 80)} cannot be read.", f"Write {usage}.")
    return knob, sorted(set(values))


def _pinned(options: Options, knob: str, value: float, flag: str) -> Options:
    """Return options under which a knob has one value in both arms."""
    grids = options.grids()
    if knob in {*grids.both, *grids.baseline, *grids.idea}:
        raise InputError(f"{knob} has values both in {flag} and in another flag.", "Give them in one place.")
    return options.model_copy(update={"grid": [*options.grid, f"{knob}={value!r}"]})


def _rungs(options: Options, plan: Callable[[Options], Planned], knob: str, values: list[float]) -> Planned:
    """Put the rungs of each idea and track side by side, from the smallest."""
    at_rungs = [_pinned(options, knob, value, "--across") for value in values]
    try:
        rungs = [plan(at_rung) for at_rung in at_rungs]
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
    # Knobs of the data are in the track's name already.
    stem = track.name.rpartition("(")[0] if track.pinned else track.name
    others = [f"{name}={item}" for name, item in track.pinned.items() if name != knob]
    if knob not in {*entry.plan.baseline, *entry.plan.idea}:
        raise InputError(
            f"--across names {knob!r}, which {entry.idea.name} on {track.name} does not have.",
            "Sweep that idea and track by themselves.",
        )
    name = track.name if knob in track.pinned else f"{stem}({', '.join([*others, setting])})"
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
