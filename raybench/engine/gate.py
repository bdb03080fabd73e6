"""Takes one candidate through the gate: trains what the rule asks for, and adds the decision to its line."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from raybench import ids
from raybench.engine.session import SweepRequest, Watcher, run_sweep
from raybench.errors import InputError, RaybenchError
from raybench.execution.executor import Executor
from raybench.inputs.comparisons import PlannedComparison
from raybench.inputs.gate import HOW_TO_RUN, Challenge, GateOptions, plan_challenge, plan_total
from raybench.inputs.script_arms import Project
from raybench.jobs import REFERENCE
from raybench.lake import Lake
from raybench.lake.line import GateLine, Row
from raybench.protocol.comparison import Comparison, Phase
from raybench.protocol.design import ALPHA
from raybench.protocol.errand import Errand
from raybench.protocol.gate import Ruling, fill_bank, judge
from raybench.protocol.gate_runs import BLOCK, FIRST_TOTAL_SEEDS, Fetched, own_seeds, rule_steps, total_steps
from raybench.protocol.needs import Asking, T
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.seeds import seed_has_no_effect
from raybench.scripts.description import ScriptArm, ScriptTask
from raybench.stats.unpaired import Samples

UNMERGED_CALLS = 25
"""Each call leaves a file in several tables, and every later call reads them all until they are merged."""


@dataclass(frozen=True)
class GateAnswer:
    """The row that answers a call."""

    row: Row
    stored: bool = False
    """Whether an earlier call wrote it."""
    unchanged: bool = False
    """Whether the candidate was the incumbent already, in which case the row is the one that made it so."""
    detail: str = ""
    """The end of the output of a run that crashed."""


class Gate:
    """One call of the gate. `new_executor` gives an executor for each time that it has to train."""

    def __init__(
        self,
        options: GateOptions,
        project: Project,
        lake: Lake,
        new_executor: Callable[[], Executor],
        watcher: Watcher,
    ) -> None:
        self.trained = 0
        self._options, self._project, self._lake = options, project, lake
        self._new_executor, self._watcher = new_executor, watcher
        self._sweep_id = ""

    def decide(self, word: str) -> GateAnswer:
        """Judge a candidate. If another gate replaces the incumbent that it beat, it meets the new one."""
        while not (answer := self._attempt(word, GateLine.settled(self._lake, self._options.line))):
            self._watcher("Another gate has changed the incumbent, so the candidate is judged against that.")
        if self.trained and len(self._lake.file_names("sweeps")) > UNMERGED_CALLS:
            try:
                self._lake.compact()
            except (RaybenchError, OSError) as error:
                self._watcher(f"The lake's files were not merged, which loses nothing: {error}")
        return answer

    def measure_total(self, line: GateLine, runs: int, command: str) -> None:
        """Add the incumbent's gain over the start to the lake, from runs that no decision uses."""
        pairing, executor = plan_total(self._project, self._options, line), self._new_executor()
        comparison = _comparison(pairing, executor)
        fetched = self._train(pairing, executor, command, total_steps(runs, in_turn=self._options.timed))
        for role, error in fetched.errors.items():
            raise RaybenchError(
                f"A run of {comparison.arm(role).name} failed: {error}.", self._failure(comparison, role)[1]
            )
        samples = Samples(fetched.scores["baseline"], fetched.scores["idea"], pairing.track.lower_is_better)
        reach = samples.t_reach(ALPHA) if samples.in_units else math.nan
        ends = {"gain": samples.gain, "ci_low": samples.gain - reach, "ci_high": samples.gain + reach}
        run_ids = {
            role: _run_ids(comparison, role, "confirm", range(first, first + runs))
            for role, first in FIRST_TOTAL_SEEDS.items()
        }
        row = {
            "line": line.name,
            "incumbent": line.number,
            "setting_id": _setting_id(comparison),
            "runs": runs,
            "metric": pairing.track.metric_name,
            "start_scores": fetched.scores["baseline"],
            "scores": fetched.scores["idea"],
            "start_run_ids": run_ids["baseline"],
            "run_ids": run_ids["idea"],
            **{name: value if math.isfinite(reach) else None for name, value in ends.items()},
        }
        self._lake.append("totals", [row], self._sweep_id)

    def _attempt(self, word: str, line: GateLine) -> GateAnswer | None:
        """Return the answer, or None if the line has moved on in a way that makes it void."""
        options, executor = self._options, self._new_executor()
        challenge = plan_challenge(word, self._project, options, line)
        comparison = _comparison(challenge.pairing, executor)
        setting, candidate = _setting_id(comparison), _described(comparison, "idea")
        unchanged = comparison.idea.id == comparison.baseline.id
        if unchanged and line.incumbents:
            return GateAnswer(line.incumbents[-1], stored=True, unchanged=True)
        if not candidate.protected and (stored := line.stored(setting, comparison.idea.id)):
            return GateAnswer(stored, stored=True)
        for warning in challenge.pairing.track.warnings:
            self._watcher(warning)
        if line.rows and all(row["setting_id"] != setting for row in line.rows):
            self._watcher(
                "The command, its data, its packages or the machine have changed. The incumbent stays, but "
                "its scores and the noise are measured again."
            )

        competes, faced = not (unchanged or candidate.protected), line.number or 0
        fresh = options.timed and competes
        experience = line.experience(setting, comparison.track.lower_is_better)
        seeds: dict[Role, range] = {"idea": own_seeds(line.name, faced, comparison.idea.id)}
        seeds["baseline"] = (
            seeds["idea"][BLOCK // 2 :] if fresh else own_seeds(line.name, faced - 1, comparison.baseline.id)
        )
        fetched = Fetched({"baseline": [] if fresh else list(experience.bank), "idea": []}, {})
        rule = judge(experience, options.alpha, fresh=fresh) if competes else fill_bank(experience)
        steps = rule_steps(rule, seeds, fetched)
        ruling = self._train(challenge.pairing, executor, options.gate_command(word), steps)
        self._check_incumbent(comparison, ruling, fetched)
        run_ids = {r: _run_ids(comparison, r, "tune", seeds[r][: len(fetched.scores[r])]) for r in ROLES}

        if not line.incumbents:
            bank = {} if fresh else {"scores": ruling.incumbent, "run_ids": run_ids["baseline"]}
            start = line.crown(self._row(comparison, "baseline", -1, "start", "first") | bank)
            assert start
            if start["arm_id"] != comparison.baseline.id:
                return None
            self._warn_of_unset_seeds(comparison, run_ids["baseline"])
            if unchanged:
                return GateAnswer(start, unchanged=True)
            line = GateLine(self._lake, line.name)
        return self._record(line, faced, challenge, comparison, ruling, fetched, run_ids)

    def _record(
        self,
        line: GateLine,
        faced: int,
        challenge: Challenge,
        comparison: Comparison,
        ruling: Ruling,
        fetched: Fetched,
        run_ids: dict[Role, list[str]],
    ) -> GateAnswer | None:
        decision, reason, message, detail = "keep" if ruling.keep else "discard", str(ruling.reason), None, ""
        if protected := _described(comparison, "idea").protected:
            reason, message = "protected", f"it changes {', '.join(protected)}, which --protect names"
        elif message := fetched.errors.get("idea"):
            decision, (reason, detail) = "crash", self._failure(comparison, "idea")
        elif ruling.reason == "no score":
            reason = "diverged"
        row = self._row(comparison, "idea", faced, decision, reason) | {
            "message": message,
            "note": self._options.note,
            "patch_hash": challenge.patch_hash,
            "scores": ruling.candidate,
            "run_ids": run_ids["idea"],
            "incumbent_scores": ruling.incumbent,
            "incumbent_run_ids": run_ids["baseline"],
            "timed": ruling.fresh,
            "alpha": self._options.alpha,
            **{name: _finite(getattr(ruling, name)) for name in ("gain", "sd", "p_value")},
        }
        if not ruling.keep:
            line.add(row)
            return GateAnswer(row, detail=detail)
        winner = line.crown(row) if line.number == faced else None
        return GateAnswer(winner) if winner and winner["decision_id"] == row["decision_id"] else None

    def _row(self, comparison: Comparison, role: Role, faced: int, decision: str, reason: str) -> Row:
        arm, options, setting = _described(comparison, role), self._options, _setting_id(comparison)
        how = options.model_dump(include=set(HOW_TO_RUN), exclude_defaults=True)
        return {
            "decision_id": ids.digest(options.line, faced, setting, arm.id, decision, reason),
            "line": options.line,
            "incumbent": faced,
            "decision": decision,
            "reason": reason,
            "candidate": arm.name,
            "arm_id": comparison.arm(role).id,
            "version": arm.code.main.text,
            "changed": arm.changed,
            "diff": arm.diff,
            "track": comparison.track.name,
            "track_id": comparison.track.id,
            "setting_id": setting,
            "options": json.dumps(how | {"folder": os.fspath(self._project.folder)}),
            "metric": options.metric,
            "lower_is_better": options.lower_is_better,
            "sweep_id": self._sweep_id,
        }

    def _train(self, pairing: PlannedComparison, executor: Executor, command: str, steps: Asking[T]) -> T:
        errand, request = Errand(steps), SweepRequest([pairing], self._options.for_runs(), command)
        self._sweep_id = request.sweep_id
        self.trained += run_sweep(request, self._lake, executor, self._watcher, errand).status.trained
        if errand.result is None:
            raise RaybenchError(
                "The script's runs could not be started.", f"See why with: raybench logs {request.sweep_id}"
            )
        return errand.result

    def _failure(self, comparison: Comparison, role: Role) -> tuple[str, str]:
        """Return the kind and the detail of the last failure of an arm in this call."""
        ours = self._lake.failures.filter(sweep_id=self._sweep_id, arm=comparison.arm(role).name)
        return ours.sort("written_at").select("kind", "traceback").collect().row(-1)

    def _check_incumbent(self, comparison: Comparison, ruling: Ruling, fetched: Fetched) -> None:
        """Refuse to judge against an incumbent with no usable scores. That is no fault of the candidate."""
        name, error = comparison.baseline.name, fetched.errors.get("baseline")
        if ruling.reason == "frozen seed":
            score = next(score for score in ruling.incumbent if score is not None)
            raise seed_has_no_effect(name, score, script=True)
        if ruling.reason == "no incumbent":
            raise InputError(
                f"There is nothing to compare with, since the runs of {name} fail: {error or 'they diverge'}",
                (self._failure(comparison, "baseline")[1].rstrip() + "\n" if error else "")
                + "Put that right first. No candidate was judged.",
            )
        if missing := ruling.incumbent.count(None):
            self._watcher(
                f"{missing} of the {len(ruling.incumbent)} runs of {name} gave no score, and are left out of "
                "its mean. That only makes a keep harder."
            )

    def _warn_of_unset_seeds(self, comparison: Comparison, run_ids: list[str]) -> None:
        runs = self._lake.scan("runs").filter(pl.col("run_id").is_in(run_ids))
        reseeded: list[Any] = runs.select("reseeded").collect()["reseeded"].to_list()
        if calls := sorted({call for calls in reseeded for call in calls or ()}):
            self._watcher(
                f"These seeds are varied: {'; '.join(calls)}. If one splits the data, exempt it with "
                "--keep-seed FILE:LINE."
            )
        elif None in reseeded and not ScriptTask.of(comparison.track.code).takes_seed:
            self._watcher(
                "The script's seed could not be varied, so luck that is written into it can pass for a gain. "
                "Put {seed} where the command takes its seed."
            )


def _comparison(pairing: PlannedComparison, executor: Executor) -> Comparison:
    return Comparison(pairing.track, pairing.baseline, pairing.idea, executor.platform(), REFERENCE)


def _described(comparison: Comparison, role: Role) -> ScriptArm:
    [description] = comparison.arm(role).parts
    assert isinstance(description, ScriptArm)
    return description


def _run_ids(comparison: Comparison, role: Role, phase: Phase, seeds: range) -> list[str]:
    return comparison.run_ids(role, phase, {}, seeds)


def _setting_id(comparison: Comparison) -> str:
    """Identify all that a run's id holds besides its arm and its seed: scores compare only within one."""
    shared = {"arm_name": "", "arm": "", "config": "", "phase": "", "split": "", "kernel": REFERENCE}
    return ids.run_ids(track=comparison.track.id, platform=comparison.platform, seeds=[0], **shared)[0]


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
