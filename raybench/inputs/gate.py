"""Checks the gate's options, and plans one candidate against an incumbent that the lake has kept."""

import hashlib
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from raybench.errors import InputError, suggest
from raybench.execution.ray.addresses import is_jobs_api
from raybench.inputs.comparisons import PlannedComparison
from raybench.inputs.generated import save_generated
from raybench.inputs.options import SCRIPT_OPTIONS, Options, Text
from raybench.inputs.script_arms import PATCHES, Project, Version
from raybench.inputs.scripts import ScriptPlanner
from raybench.lake import Lake
from raybench.lake.line import DEFAULT_LINE, GateLine, Row, number_made_by
from raybench.plugins.description import SCRIPT, Code, Source
from raybench.protocol.design import ALPHA
from raybench.protocol.plan import Grids, make_plan
from raybench.scripts import trees
from raybench.scripts.description import ARCHIVES, ScriptVersion
from raybench.scripts.workspace import arm_files

HOW_TO_RUN = (
    *("script", *SCRIPT_OPTIONS, "timed"),
    *("cluster", "address", "workers", "gpus_per_trial", "cpus_per_trial", "timeout"),
)
"""The options that a line stores, so that its total gain can be measured without them."""
ACCEPTED = (*HOW_TO_RUN, "line", "start", "alpha", "note", "lake", "verbose")
BUDGETS = ("max_runs", "max_hours")


class GateOptions(Options):
    """The options of `raybench gate`. Those of a sweep that it does not take stay at their defaults."""

    line: Annotated[str, Field(min_length=1)] = DEFAULT_LINE
    start: Text = "HEAD"
    alpha: Annotated[float, Field(gt=0, le=0.5)] = ALPHA
    note: str | None = None

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "GateOptions":
        for option in (option for option in given if option not in ACCEPTED):
            raise InputError(
                f"--{option.replace('_', '-')} is not an option of the gate.",
                "A candidate gets at most 5 runs, and most get one. End the loop when your budget is spent."
                if option in BUDGETS
                else suggest(option, ACCEPTED),
            )
        options = cls.read(given)
        assert isinstance(options, cls)
        if options.script is None:
            raise InputError(
                "The gate needs a script.",
                'Add --script "python train.py", --metric NAME, and --lower-is-better or --higher-is-better.',
            )
        options.for_runs().check()
        if is_jobs_api(options.settings(keep_ray=False).cluster_address):
            raise InputError(
                "The gate cannot go through the Jobs API.",
                "Call it on a node of the cluster, with --cluster.",
            )
        return options

    def for_runs(self) -> Options:
        """Return the options of the sweep that trains the gate's runs."""
        shared = self.model_dump(include={*HOW_TO_RUN, "lake", "verbose"} - {"timed"})
        # The design only feeds the estimate of the runs that are left, which `raybench status` shows.
        return Options(**shared, against="the incumbent", protocol="default", seeds=2)

    def gate_command(self, candidate: str) -> str:
        """Return a command line that repeats the call."""
        return shlex.join(["raybench", "gate", *shlex.split(self.command([candidate]))[2:]])


@dataclass(frozen=True)
class Challenge:
    """A candidate, as the idea, and the incumbent, as the baseline."""

    pairing: PlannedComparison
    patch_hash: str | None
    """This identifies a candidate that is a patch, which could not be applied again once it is kept."""


def open_project(options: GateOptions, lake: Lake, *words: str) -> Project:
    return Project(Path(options.folder or "."), [*words, lake.location])


def plan_challenge(word: str, project: Project, options: GateOptions, line: GateLine) -> Challenge:
    """Plan the candidate that `word` names against the line's incumbent, or its start if it has none yet."""
    last = line.incumbents[-1] if line.incumbents else None
    if last and (last["metric"], last["lower_is_better"]) != (options.metric, options.lower_is_better):
        direction = "lower" if last["lower_is_better"] else "higher"
        raise InputError(
            f"The line {line.name} was judged on {last['metric']}, with --{direction}-is-better.",
            "Give those, or begin another line with --line NAME.",
        )
    base = kept_version(line.lake, last) if last else options.start or "HEAD"
    planner = ScriptPlanner(project, options.for_runs(), base)
    patch_hash = _patch_hash(project.folder / os.path.expanduser(word))
    if last and patch_hash and patch_hash == last["patch_hash"]:
        version = replace(planner.base, name=word)
    else:
        version = project.version(word, planner.base, planner.task.script)
    if version.settings:
        version = replace(version, settings=planner.base.settings | version.settings)
    pairing = _paired(planner, version)
    if pairing.idea.id != pairing.baseline.id:
        warnings = [*planner.warnings(version, pairing.idea, pairing.baseline)]
        if last and word == last["candidate"] == ".":
            warnings += _uncommitted_keep(project, planner.base, last)
        pairing = replace(pairing, track=replace(pairing.track, warnings=tuple(warnings)))
    return Challenge(pairing, patch_hash)


def plan_total(project: Project, options: GateOptions, line: GateLine) -> PlannedComparison:
    """Plan the line's incumbent, as the idea, against its start."""
    start, last = (kept_version(line.lake, line.incumbents[end]) for end in (0, -1))
    return _paired(ScriptPlanner(project, options.for_runs(), start), last)


def kept_version(lake: Lake, row: Row) -> Version:
    """Return the files and the settings of the incumbent that a row made, from the lake's own archives."""
    code = Code(Source(SCRIPT, row["version"]), SCRIPT, {}, "", {})
    stored = ScriptVersion.of(code)
    try:
        archives = {name: lake.read_file(f"{ARCHIVES}/{name}") for name in stored.archives}
    except FileNotFoundError:
        raise InputError(
            f"The lake lacks the files of incumbent {number_made_by(row)}.",
            f"Copy its folder {ARCHIVES} along with its tables, or begin another line with --line NAME.",
        ) from None
    tree = arm_files(replace(code, folder=str(save_generated(archives))))
    return Version(f"incumbent {number_made_by(row)}", tree, None, stored.settings)


def _paired(planner: ScriptPlanner, version: Version) -> PlannedComparison:
    baseline = planner.arm(planner.base, "baseline")
    # The engine tells two arms apart by their names.
    name = version.name + " (candidate)" * (version.name == baseline.name)
    idea = planner.arm(replace(version, name=name), "idea")
    return PlannedComparison(
        planner.track, baseline, idea, make_plan(planner.track, baseline, idea, Grids(), rivals=True)
    )


def _patch_hash(path: Path) -> str | None:
    if path.suffix.lower() not in PATCHES or not os.path.isfile(path):
        return None
    [blob] = trees.read_files(path.resolve().parent, [path.resolve().name], str(path)).values()
    return hashlib.sha256(blob.content).hexdigest()


def _uncommitted_keep(project: Project, incumbent: Version, row: Row) -> list[str]:
    """Warn if HEAD lacks the last edit that was kept, since a loop that has lost it can hardly win again."""
    head = project.repository.tree(project.head, "HEAD") if project.head else {}
    hashes = trees.ContentHashes(project.root)
    kept, committed = (
        hashes.of({name: tree[name] for name in row["changed"] if name in tree})
        for tree in (incumbent.tree, head)
    )
    if kept == committed:
        return []
    return [
        f"HEAD lacks the last edit that was kept, to {', '.join(row['changed'])}. Commit it. If it is lost, "
        "`raybench incumbent --export FOLDER` gives it back."
    ]
