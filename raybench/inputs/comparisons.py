"""The comparisons of a sweep, settled and validated before anything trains."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from raybench import limits
from raybench.errors import InputError, suggest
from raybench.inputs.ablation import nothing_to_ablate, with_parts
from raybench.inputs.catalog import Catalog, Stack, Unloaded
from raybench.inputs.options import Options
from raybench.inputs.pinning import pinned, sized
from raybench.inputs.scripts import script_comparer
from raybench.inputs.table.making import table_track
from raybench.inputs.trainers import trainers_track
from raybench.jobs import Failure
from raybench.plugins.description import BASELINE, Arm, Plugin, TrackDescription
from raybench.plugins.locations import definition_line
from raybench.plugins.source import read_source
from raybench.plugins.space import COUNTS
from raybench.plugins.stacking import stacked
from raybench.protocol.design import ALPHA, Design
from raybench.protocol.grids import natural_size
from raybench.protocol.plan import Grids, Plan, make_plan
from raybench.stats.power import fewest_seeds, smallest_p

DEFAULT_TRACK = "tabular"


@dataclass(frozen=True)
class PlannedComparison:
    """A comparison whose kernel is not known yet."""

    track: TrackDescription
    baseline: Arm
    idea: Arm
    plan: Plan

    @property
    def arms(self) -> tuple[Arm, ...]:
        """Every arm that it trains, with those of an ablation."""
        return self.baseline, self.idea, *self.plan.rests


@dataclass(frozen=True)
class LoadFailure:
    """A comparison that counts in the error budget, but whose idea could not be imported."""

    track: TrackDescription | str
    idea: Unloaded


Planned = list[PlannedComparison | LoadFailure]


def plan_comparisons(ideas: Sequence[str], options: Options, catalog: Catalog) -> Planned:
    """Return a comparison for each idea and track. The catalog says whether a mistake stops them all."""
    if options.script is not None:
        return _checked(_of_scripts(ideas, options, catalog), options)
    tracks = tracks_of(options, catalog)
    found = _distinct(catalog.ideas(ideas), catalog.keep_going)
    limits.COMPARISONS.check(len(found) * max(1, len(tracks)), "The sweep")
    other = options.baseline or options.against
    baseline = _arm(catalog.one_idea(other)) if other else Arm(BASELINE)
    # A file or a folder of ideas may hold their rival too.
    found = [parts for parts in found if parts != _rival(parts, baseline, catalog).parts] or found
    planned: Planned = []
    for parts in found:
        plan = partial(_of_idea, parts, baseline, tracks, options, catalog)
        for entry in catalog.attempt(_name(parts), plan):
            if isinstance(entry, Unloaded):
                planned += [LoadFailure(track, entry) for track in tracks] or [LoadFailure("", entry)]
            else:
                planned.append(entry)
    return _checked(planned, options)


def _of_scripts(words: Sequence[str], options: Options, catalog: Catalog) -> Planned:
    track, compare = script_comparer(words, options)

    def planned(word: str) -> list[PlannedComparison]:
        pairing = PlannedComparison(*compare(word))
        _check_size(pairing, options.budget)
        return [pairing]

    entries = (
        entry for word in dict.fromkeys(words) for entry in catalog.attempt(word, partial(planned, word))
    )
    return [LoadFailure(track, entry) if isinstance(entry, Unloaded) else entry for entry in entries]


def _of_idea(
    parts: Stack | Unloaded, baseline: Arm, tracks: list[TrackDescription], options: Options, catalog: Catalog
) -> Sequence[PlannedComparison | Unloaded]:
    if isinstance(parts, Unloaded):
        return [parts]
    grids, rival = options.grids(), _rival(parts, baseline, catalog)
    idea = _arm(parts + baseline.parts if options.baseline else parts)
    if idea.name == rival.name:
        raise InputError(
            f"{idea.name} is the name of both arms.", "Leave it out of the ideas, or rename one."
        )
    planned = []
    if idea.trainer or rival.trainer:
        track = trainers_track(rival, idea, options)
        planned.append(
            PlannedComparison(track, rival, idea, make_plan(track, rival, idea, grids, rivals=True))
        )
    else:
        for track in tracks or [_own_track(idea, catalog)]:
            plan = make_plan(track, baseline, idea, grids, rivals=bool(options.against))
            track = pinned(sized(track, options), baseline, idea, plan)
            planned.append(PlannedComparison(track, baseline, idea, plan))
    for pairing in planned:
        _check_size(pairing, options.budget)
    return planned


def _own_track(idea: Arm, catalog: Catalog) -> TrackDescription:
    naming = next((part for part in idea.parts if part.track != DEFAULT_TRACK), idea.parts[0])
    try:
        return catalog.track(naming.track, of=naming)
    except InputError as error:
        if not error.file:
            error.file = naming.code.main.path
            error.line = definition_line(naming.code.main, naming.code.class_name, "track")
        raise


def _checked(planned: Planned, options: Options) -> Planned:
    pairings = [entry for entry in planned if isinstance(entry, PlannedComparison)]
    _check_track_names(pairings)
    _check_rival_names(pairings)
    _check_grids(pairings, options.grids(), _words_of_broken_files(planned))
    for knob in options.design().tune_at:
        for pairing in pairings:
            _check_tune_at(knob, pairing)
    if not options.ablate:
        return planned
    planned = [with_parts(e, options) if isinstance(e, PlannedComparison) else e for e in planned]
    if all(isinstance(entry, PlannedComparison) and not entry.plan.parts for entry in planned):
        raise nothing_to_ablate(options)
    return planned


def tracks_of(options: Options, catalog: Catalog) -> list[TrackDescription]:
    """Those that the options name, if any."""
    tracks = [table_track(options, catalog)] if options.data else []
    return tracks + list({id(track): track for track in map(catalog.track, options.track)}.values())


def warnings_about(planned: Planned, design: Design, replication: int = 1) -> list[str]:
    """`replication` is the last number that the sweep would take under --replicate."""
    doubts = (
        warning
        for entry in planned
        if isinstance(entry, PlannedComparison)
        for warning in entry.track.warnings
    )
    fixed = (
        f"{entry.track.name} has a fixed test set, which new seeds do not renew, so no win there counts as "
        "replicated. Split its data anew for each seed, or confirm a win on new test data."
        for entry in planned
        if design.replicate and isinstance(entry, PlannedComparison) and entry.plan.fixed_test_set
    )
    return [*dict.fromkeys([*doubts, *fixed]), *_design_warnings(design, len(planned), replication)]


def _design_warnings(design: Design, comparisons: int, j: int) -> Iterator[str]:
    """Says so if not even a clean sweep of the seeds could reach significance."""
    size, weight, *_ = design.looks(replication=j if design.replicate else None)[-1]
    shared = design.rules.alpha_shares(comparisons, j if design.replicate else None)
    level = weight * ALPHA / shared * (2 if design.claim == "no-worse" else 1)
    if design.rules.paired and smallest_p(size) > level:
        among = f" among {comparisons} comparisons" if comparisons > 1 and shared == comparisons else ""
        among = f" in this lake's replication number {j}" if design.replicate else among
        yield (
            f"{size} seeds cannot reach significance{among}, so no idea can be found to help or harm. "
            f"Use --seeds {fewest_seeds(level)} or more, or leave --seeds out. "
            "--protocol lean needs fewer, but assumes more."
        )


def _arm(parts: Stack) -> Arm:
    return stacked("+".join(part.name for part in parts), parts)


def _rival(idea: Stack | Unloaded, given: Arm, catalog: Catalog) -> Arm:
    """A trainer for which none is given meets the one in its file that is called `baseline`."""
    if given.parts or isinstance(idea, Unloaded) or not idea[0].trainer:
        return given
    return Arm(BASELINE, catalog.beside(idea[0], BASELINE))


def _place(plugin: Plugin) -> str:
    return f"{plugin.code.main.path}:{plugin.code.class_name}"


def _name(idea: Stack | Unloaded) -> str:
    return idea.name if isinstance(idea, Unloaded) else "+".join(part.name for part in idea)


def _distinct(found: list[Stack | Unloaded], keep_going: bool) -> list[Stack | Unloaded]:
    """An idea that was named twice is kept once. Two different ideas may not share a name.

    Under `keep_going` the first that loaded keeps the name, and the others are set aside under their places.
    """
    first_loaded = {_name(idea): idea for idea in reversed(found) if not isinstance(idea, Unloaded)}
    holders = first_loaded if keep_going else {}
    kept: dict[str, Stack | Unloaded] = {}
    for idea in found:
        name = _name(idea)
        first = holders.get(name) or kept.get(name) or idea
        if first == idea:
            kept[name] = idea
            continue
        places = [
            "a file that fails to import" if isinstance(item, Unloaded) else "+".join(map(_place, item))
            for item in (first, idea)
        ]
        clash = InputError(
            f"Two ideas are named {name}: {places[0]} and {places[1]}.",
            "Rename one class, or give it a `name` of its own.",
            code="invalid_plugin",
        )
        if isinstance(idea, Unloaded):
            aside = Unloaded(idea.failure.fault.file or f"{name} ({len(kept) + 1})", idea.failure)
        else:
            code = idea[0].code
            clash.file, clash.line = code.main.path, definition_line(code.main, code.class_name, "name")
            aside = Unloaded(places[1], Failure.of_mistake(clash))
        if not keep_going:
            raise clash
        kept[aside.name] = aside
    return list(kept.values())


def _check_track_names(pairings: list[PlannedComparison]) -> None:
    named: dict[str, TrackDescription] = {}
    for track in (pairing.track for pairing in pairings):
        first = named.setdefault(track.name, track)
        if first.id != track.id and not track.code.class_name:
            raise InputError(
                f"Trainers of different tasks share the name {track.name}.",
                'Name each task, as in @rb.trainer(track="houses", ...).',
            )
        if first.id != track.id:
            raise InputError(
                f"Two tracks are named {track.name}: {_place(first)} and {_place(track)}.",
                "Rename one class, or give it a `name` of its own.",
            )


def _check_rival_names(pairings: list[PlannedComparison]) -> None:
    """Checks and packs are shared by the names of the track and the arm, so each must mean one thing."""
    named: dict[tuple[str, str], PlannedComparison] = {}
    for pairing in pairings:
        track, rival = pairing.track, pairing.baseline
        first = named.setdefault((track.name, rival.name), pairing)
        if (first.baseline.id, first.plan.baseline) == (rival.id, pairing.plan.baseline):
            continue
        if rival.trainer:
            raise InputError(
                f"Two trainers are named {rival.name} on {track.name}: "
                f"{_place(first.baseline.parts[0])} and {_place(rival.parts[0])}.",
                "Choose one with --against, or sweep the files one at a time.",
            )
        raise InputError(
            f"Two tracks are named {track.name}, with different grids: "
            f"{_place(first.track)} and {_place(track)}.",
            "Give them the same `grid`, or rename one.",
        )


def _check_tune_at(knob: str, pairing: PlannedComparison) -> None:
    """Refuse a knob that is tuned itself, that an arm does not have, or that would change the task."""
    track, plan = pairing.track, pairing.plan
    for arm, space in ((pairing.baseline, plan.baseline), (pairing.idea, plan.idea_knobs)):
        known = {*space, *track.knobs, *((*COUNTS, "steps") if arm.descends else ())}
        if knob in space and len(space[knob].values) != 1:
            raise InputError(f"{knob} is both tuned and named by --tune-at.", "Give it one value in --grid.")
        if knob not in known and not arm.is_script:
            raise InputError(
                f"--tune-at names {knob!r}, but {arm.name} has no such knob.", suggest(knob, known)
            )
    if knob in track.data_knobs:
        raise InputError(
            f"The data or the metric of {track.name} depends on {knob}, so --tune-at cannot change it.",
            "Tune on shorter runs, as in --tune-at steps=500.",
        )
    if knob == "epochs" and (track.steps or "steps" in plan.baseline):
        raise InputError(f"A run of {track.name} is counted in steps.", "Write --tune-at steps=N.")


def _words_of_broken_files(planned: Planned) -> set[str]:
    """Return the words in the files that did not load, among which are the names of their knobs."""
    words: set[str] = set()
    for file in {entry.idea.failure.fault.file for entry in planned if isinstance(entry, LoadFailure)}:
        with suppress(InputError):
            words.update(re.findall(r"\w+", read_source(Path(file)).text) if file else ())
    return words


def _check_grids(pairings: list[PlannedComparison], grids: Grids, excused: set[str]) -> None:
    baseline = {knob for pairing in pairings for knob in pairing.plan.baseline}
    idea = {knob for pairing in pairings for knob in pairing.plan.idea}
    for given, known in ((grids.both, baseline | idea), (grids.baseline, baseline), (grids.idea, idea)):
        for knob in given:
            if pairings and knob not in known | excused:
                raise InputError(
                    f"--grid names {knob!r}, but no such arm has that knob.", suggest(knob, known)
                )


def _check_size(pairing: PlannedComparison, budget: int | None) -> None:
    if budget is None:
        limits.CONFIGS.check(natural_size(pairing.plan.baseline), f"The grid of {pairing.baseline.name}")
        limits.CONFIGS.check(natural_size(pairing.plan.idea), f"The grid of {pairing.idea.name}")
