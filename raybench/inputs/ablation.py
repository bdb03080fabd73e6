"""Plans `--ablate`: for each part of a stack, the arm that lacks it and the knobs which that arm searches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from raybench.errors import InputError
from raybench.inputs.options import Options
from raybench.inputs.script_arms import settings_in
from raybench.inputs.scripts import script_comparer
from raybench.plugins.description import Arm
from raybench.protocol.plan import Part, make_plan

if TYPE_CHECKING:
    from raybench.inputs.comparisons import PlannedComparison


def with_parts(entry: PlannedComparison, options: Options) -> PlannedComparison:
    """Return the comparison with its idea's parts in its plan, if the idea has two or more."""
    parts = (_settings if options.script else _ideas)(entry, options)
    return replace(entry, plan=replace(entry.plan, parts=tuple(parts)))


def nothing_to_ablate(options: Options) -> InputError:
    return InputError(
        "--ablate needs an idea of two parts or more.",
        "Give an arm with several settings that the baseline lacks, as in rotary=True,dropout=0.1."
        if options.script
        else "Give a stack, as in clip+weight_ema.",
    )


def _ideas(entry: PlannedComparison, options: Options) -> Iterator[Part]:
    """Yield the ideas of a stack, other than those on which both arms are built."""
    track, baseline, grids = entry.track, entry.baseline, options.grids()
    own = entry.idea.parts[: len(entry.idea.parts) - len(baseline.parts)]
    for part in own if len(own) > 1 else ():
        kept = tuple(other for other in entry.idea.parts if other is not part)
        rest = Arm("+".join(other.name for other in kept), kept)
        alone = make_plan(track, baseline, Arm(part.name, (part, *baseline.parts)), grids)
        yield Part(part.name, rest, make_plan(track, baseline, rest, grids), alone.may_decay)


def _settings(entry: PlannedComparison, options: Options) -> Iterator[Part]:
    """Yield a script's settings. One that is left out has the baseline's value, or else the script's own."""
    settings, usual = settings_in(entry.idea.name), settings_in(entry.baseline.name)
    changed = [knob for knob, value in settings.items() if usual.get(knob) != value]
    if len(changed) < 2:
        return
    rests = ({**settings, knob: usual.get(knob)} for knob in changed)
    words = [
        ",".join(f"{knob}={value}" for knob, value in rest.items() if value is not None) for rest in rests
    ]
    _, compare = script_comparer(words, options)
    for knob, (_, _, rest, plan) in zip(changed, map(compare, words), strict=True):
        yield Part(f"{knob}={settings[knob]}", rest, plan)
