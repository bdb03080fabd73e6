"""What can be learnt of an idea in seconds, with no Ray and no lake."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raybench.analysis.document.check import CheckReport
from raybench.analysis.fields import Json
from raybench.authoring.knob_warnings import ignored_rate, unread_knobs
from raybench.engine.checks import check_job, refusal, shared_kernel
from raybench.errors import InputError
from raybench.execution.executor import Executor, perform_all
from raybench.execution.local import LocalExecutor
from raybench.inputs.arguments import as_words
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import LoadFailure, Planned, PlannedComparison, plan_comparisons, tracks_of
from raybench.inputs.options import Options
from raybench.inputs.pinning import pinned, sized
from raybench.inputs.study import with_study
from raybench.jobs import (
    REFERENCE,
    Check,
    Checked,
    Described,
    Failure,
    Result,
    RunSpec,
    SmokeResult,
    SmokeRun,
)
from raybench.plugins.description import BASELINE, Arm
from raybench.plugins.locations import locate
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.plan import make_plan
from raybench.protocol.seeds import SEEDS_TO_DIFFER

SMOKE_RUN_SECONDS = 0.3
"""For each config. A run that is quicker than this is made in full."""


def check(*ideas: Any, pdb: bool = False, **options: Any) -> list[Json]:
    """Load ideas, run their self-checks and a few steps, and say what a sweep would meet.

    Ideas and keywords are as for `rb.sweep`; with a track and no idea, the track's baseline is checked.
    `pdb` first makes one run of each in this process, under the debugger.

    >>> [report] = rb.check("mine.py", track="vision")
    >>> report["status"], report["deterministic"], report["active"], report["lanes"]
    """
    words, flags = with_study(*as_words(ideas, options))
    flags.check()
    if pdb and flags.script:
        raise InputError("--pdb does not apply to a script.", "Run its command under your debugger.")
    with LocalExecutor(flags.timeout, keep=True) as executor:
        planned = _plan_comparisons(words, flags, Catalog(executor, keep_going=flags.keep_going))
        checker = _Checker(executor, flags)
        for entry in planned if pdb else ():
            checker.debug(entry)
        return checker.reports(planned)


def _plan_comparisons(words: Sequence[str], options: Options, catalog: Catalog) -> Planned:
    track_files = [word for word in words if not options.script and _holds_only_tracks(word, catalog)]
    options = options.model_copy(update={"track": [*options.track, *track_files]})
    if ideas := [word for word in words if word not in track_files]:
        return plan_comparisons(ideas, options, catalog)
    if not (tracks := tracks_of(options, catalog)):
        raise InputError("Nothing was given to check.", "Name an idea or a track: `raybench check mine.py`.")
    plain = Arm(BASELINE)
    plans = [(sized(track, options), make_plan(track, plain, plain, options.grids())) for track in tracks]
    return [PlannedComparison(pinned(track, plain, plain, plan), plain, plain, plan) for track, plan in plans]


def _holds_only_tracks(word: str, catalog: Catalog) -> bool:
    file, _, member = word.rpartition(":") if not os.path.isfile(word) else (word, "", "")
    if not os.path.isfile(file):
        return False
    [(_, described)] = catalog.contents(file)
    if not isinstance(described, Described):
        return False
    if member:
        return any(member in (track.name, track.code.class_name) for track in described.tracks)
    return bool(described.tracks) and not described.ideas


class _Checker:
    """Runs the checks that a sweep would, and then smoke runs, each in a process of its own."""

    def __init__(self, executor: Executor, options: Options) -> None:
        self._executor = executor
        self._options = options
        self._platform = executor.platform()
        self._checks: dict[str, Result] = {}

    def debug(self, entry: PlannedComparison | LoadFailure) -> None:
        from raybench.authoring.debugger import run_here

        if isinstance(entry, PlannedComparison):
            _, job = self._job(entry, "idea")
            codes = [plugin.code for plugin in (entry.track, *entry.idea.parts)]
            spec = RunSpec("", job.configs[0], FIRST_TUNING_SEED)
            run_here(codes, entry.idea.name, spec, job.device, score_test=False, debug=True)

    def reports(self, planned: Planned) -> list[Json]:
        loaded = [entry for entry in planned if isinstance(entry, PlannedComparison)]
        checks = dict(self._job(entry, role) for entry in loaded for role in ROLES)
        self._checks = dict(zip(checks, perform_all(self._executor, list(checks.values())), strict=True))
        jobs = [
            {} if isinstance(e, LoadFailure) or self._problem(e) else self._smoke_runs(e) for e in planned
        ]
        results = iter(perform_all(self._executor, [job for named in jobs for job in named.values()]))
        return [
            self._report(entry, {name: next(results) for name in named})
            for entry, named in zip(planned, jobs, strict=True)
        ]

    def _job(self, entry: PlannedComparison, role: Role) -> tuple[str, Check]:
        return check_job(entry, role, self._platform, self._options)

    def _checked(self, entry: PlannedComparison, role: Role) -> Any:
        return self._checks[self._job(entry, role)[0]]

    def _problem(self, entry: PlannedComparison) -> Json | None:
        """Return the status, message and detail of the first check that did not pass."""
        for role in ROLES:
            result = self._checked(entry, role)
            if isinstance(result, Failure) or result.status != "ok":
                return _stopped(
                    result, entry.idea, entry.baseline.name if role == "baseline" and entry.idea.parts else ""
                )
        return None

    def _smoke_runs(self, entry: PlannedComparison) -> dict[str, SmokeRun]:
        baseline, job = (self._job(entry, role)[1] for role in ROLES)
        seconds = self._checked(entry, "idea").seconds
        share = min(1.0, SMOKE_RUN_SECONDS / seconds) if seconds else 1.0
        first = SmokeRun(job.track, job.device, job.arm, job.configs, share, SEEDS_TO_DIFFER)
        jobs = {
            "first": replace(first, rehearse=True),
            "again": replace(first, configs=job.configs[:1], most_seeds=1),
        }
        if job.arm.is_script:
            return {"first": first}
        if job.arm.trainer:
            return {"rival": replace(first, arm=entry.baseline, configs=baseline.configs), **jobs}
        if job.arm.parts and entry.plan.descends:
            # It runs at the idea's own rates, since a difference in them would pass for an effect.
            configs = tuple({**baseline.configs[0], **config} for config in job.configs)
            jobs["baseline"] = replace(first, arm=entry.baseline, configs=configs)
        return jobs

    def _report(self, entry: PlannedComparison | LoadFailure, smoke: dict[str, Any]) -> Json:
        heading: Json = {
            "idea": entry.idea.name,
            "track": getattr(entry.track, "name", entry.track) or None,
            "warnings": list(getattr(entry.track, "warnings", ())),
        }
        return CheckReport(**heading | self._findings(entry, smoke)).as_json()

    def _findings(self, entry: PlannedComparison | LoadFailure, smoke: dict[str, Any]) -> Json:
        if isinstance(entry, LoadFailure):
            return _stopped(entry.idea.failure, entry.idea.name)
        for name, result in smoke.items():
            if isinstance(result, Failure):
                return _stopped(result, entry.idea, entry.baseline.name if name == "rival" else "")
        return self._problem(entry) or self._facts(entry, smoke)

    def _facts(self, entry: PlannedComparison, smoke: dict[str, SmokeResult]) -> Json:
        baseline, idea = (self._checked(entry, role) for role in ROLES)
        first = smoke["first"]
        if entry.idea.is_script:
            silent = [f"It gave no {entry.track.metric_name} in its first half minute, and was stopped."]
            warnings = [*entry.track.warnings, *([] if first.outcomes else silent)]
            return {
                "diverged": None in first.outcomes,
                "lanes": False,
                "lanes_reason": "a script runs its own loop",
                "warnings": warnings,
            }
        deterministic = first.outcomes[0] == smoke["again"].outcomes[0]
        in_lanes = shared_kernel(baseline, idea) != REFERENCE
        asked = self._options.engine == REFERENCE
        otherwise = "the reference loop was asked for" if asked else "too few runs to repay them"
        otherwise = "a trainer runs its own loop" if entry.idea.trainer else otherwise
        return {
            "self_check": "passed" if any(part.checks_itself for part in entry.idea.parts) else None,
            "deterministic": deterministic,
            "active": smoke["baseline"].outcomes != first.outcomes
            if deterministic and "baseline" in smoke
            else None,
            "diverged": None in first.outcomes,
            "lanes": in_lanes,
            "lanes_reason": None if in_lanes else idea.message or baseline.message or otherwise,
            "steps": first.steps,
            "seconds": idea.seconds or first.seconds,
            "warnings": [
                *entry.track.warnings,
                *first.warnings,
                *unread_knobs(entry.idea, entry.track),
                *ignored_rate(self._job(entry, "idea")[1].configs, first.outcomes),
            ],
        }


def _stopped(result: Failure | Checked, arm: Arm | str, culprit: str = "") -> Json:
    kind, message, detail = (
        (result.kind, result.message, result.detail) if isinstance(result, Failure) else refusal(result)
    )
    fault = locate(kind, detail, result.fault if isinstance(result, Failure) else None, arm)
    message = f"In {culprit}: {message}" if culprit else message
    return {"status": kind, "message": message, "detail": detail, **fault._asdict()}
