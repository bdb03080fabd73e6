"""What can be learnt of an idea in seconds, with no Ray and no lake."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from raybench.analysis.fields import Json
from raybench.engine.checks import check_job, refusal, shared_kernel
from raybench.errors import InputError
from raybench.execution import machine
from raybench.execution.local import LazyNursery
from raybench.execution.nursery import Nursery
from raybench.inputs.arguments import as_words
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import LoadFailure, Planned, PlannedComparison, plan_comparisons, tracks_of
from raybench.inputs.options import Options
from raybench.inputs.study import with_study
from raybench.jobs import (
    REFERENCE,
    Check,
    Checked,
    Described,
    Failure,
    RunSpec,
    SmokeResult,
    SmokeRun,
)
from raybench.plugins.description import BASELINE, Arm
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.plan import make_plan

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
    with LazyNursery(keep=True) as nursery:
        planned = _plan_comparisons(words, flags, Catalog(nursery, flags.timeout))
        checker = _Checker(nursery, flags)
        for entry in planned if pdb else ():
            checker.debug(entry)
        pool = ThreadPoolExecutor(machine.cores())
        try:
            checker.run_checks(planned, pool)
            return list(pool.map(checker.report, planned))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _plan_comparisons(words: Sequence[str], options: Options, catalog: Catalog) -> Planned:
    track_files = [word for word in words if _holds_only_tracks(word, catalog)]
    options = options.model_copy(update={"track": [*options.track, *track_files]})
    if ideas := [word for word in words if word not in track_files]:
        return plan_comparisons(ideas, options, catalog)
    if not (tracks := tracks_of(options, catalog)):
        raise InputError("Nothing was given to check.", "Name an idea or a track: `raybench check mine.py`.")
    plain = Arm(BASELINE)
    return [
        PlannedComparison(track, plain, plain, make_plan(track, plain, plain, options.grids()))
        for track in tracks
    ]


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


class _Stopped(Exception):
    """With the status and the words that the report gives."""


class _Checker:
    def __init__(self, nursery: Callable[[], Nursery], options: Options) -> None:
        self._nursery = nursery
        self._options = options
        self._platform = machine.platform()
        self._checks: dict[str, Any] = {}

    def run_checks(self, planned: Planned, pool: ThreadPoolExecutor) -> None:
        """Those that a sweep would run, each once."""
        jobs = dict(
            self._job(entry, role)
            for entry in planned
            if isinstance(entry, PlannedComparison)
            for role in ROLES
        )
        results = pool.map(lambda job: self._nursery().perform(job, self._options.timeout), jobs.values())
        self._checks = dict(zip(jobs, results, strict=True))

    def _job(self, pairing: PlannedComparison, role: Role) -> tuple[str, Check]:
        return check_job(pairing, role, self._platform, self._options.engine)

    def debug(self, entry: PlannedComparison | LoadFailure) -> None:
        from raybench.authoring.debugger import run_here

        if isinstance(entry, PlannedComparison):
            _, job = self._job(entry, "idea")
            codes = [plugin.code for plugin in (entry.track, *entry.idea.parts)]
            spec = RunSpec("", job.configs[0], FIRST_TUNING_SEED)
            run_here(codes, entry.idea.name, spec, job.device, score_test=False, debug=True)

    def report(self, entry: PlannedComparison | LoadFailure) -> Json:
        report = {
            "idea": entry.idea.name,
            "track": getattr(entry.track, "name", entry.track) or None,
            "status": "ok",
            **dict.fromkeys(("message", "detail", "self_check", "deterministic", "active", "diverged")),
            **dict.fromkeys(("lanes", "lanes_reason", "steps", "seconds")),
            "warnings": list(getattr(entry.track, "warnings", ())),
        }
        try:
            if isinstance(entry, LoadFailure):
                raise _Stopped(*vars(entry.idea.failure).values())
            report |= self._facts(entry)
        except _Stopped as stopped:
            report |= dict(zip(("status", "message", "detail"), stopped.args, strict=True))
        return report

    def _facts(self, pairing: PlannedComparison) -> Json:
        baseline_id, baseline_job = self._job(pairing, "baseline")
        idea_id, job = self._job(pairing, "idea")
        baseline = self._checked(baseline_id, f"In {pairing.baseline.name}: " * bool(job.arm.parts))
        idea = self._checked(idea_id, "")
        share = min(1.0, SMOKE_RUN_SECONDS / idea.seconds) if idea.seconds else 1.0
        smoke_job = SmokeRun(job.track, job.device, job.arm, job.configs, share)
        first, again = (
            self._smoke_run(smoke_job),
            self._smoke_run(replace(smoke_job, configs=job.configs[:1])),
        )
        deterministic = first.outcomes[0] == again.outcomes[0]
        active = None
        if deterministic and job.arm.parts and pairing.plan.descends:
            # At the idea's own rates, since a difference in them would pass for an effect.
            configs = tuple({**baseline_job.configs[0], **config} for config in job.configs)
            active = self._smoke_run(replace(smoke_job, arm=pairing.baseline, configs=configs)) != first
        in_lanes = shared_kernel(baseline, idea) != REFERENCE
        otherwise = "a trainer runs its own loop" if job.arm.trainer else "the reference loop was asked for"
        return {
            "self_check": "passed" if any(part.checks_itself for part in job.arm.parts) else None,
            "deterministic": deterministic,
            "active": active,
            "diverged": None in first.outcomes,
            "lanes": in_lanes,
            "lanes_reason": None if in_lanes else idea.message or baseline.message or otherwise,
            "steps": first.steps,
            "seconds": idea.seconds or None,
        }

    def _checked(self, check_id: str, blame: str) -> Checked:
        result = self._checks[check_id]
        if isinstance(result, Failure):
            raise _Stopped(result.kind, blame + result.message, result.detail)
        if result.status != "ok":
            kind, message, detail = refusal(result)
            raise _Stopped(kind, blame + message, detail)
        return result

    def _smoke_run(self, job: SmokeRun) -> SmokeResult:
        """Each in a process of its own, as runs on different workers are."""
        result = self._nursery().perform(job, self._options.timeout)
        if isinstance(result, Failure):
            raise _Stopped(result.kind, result.message, result.detail)
        assert isinstance(result, SmokeResult)
        return result
