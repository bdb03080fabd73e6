"""The runner for a script, which trains by running a command in a copy of its arm."""

import math
import os
import shlex
import signal
import time
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from raybench.errors import InputError, RunFailed
from raybench.jobs import Check, Checked, RunResult, RunSpec, SmokeResult, SmokeRun, Train
from raybench.plugins.description import Code
from raybench.plugins.files import check_unchanged
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.scripts import command, constants, environment, scores
from raybench.scripts.description import ScriptTask, ScriptVersion
from raybench.scripts.process import ScriptProcess, kill_leftovers
from raybench.scripts.untracked import SOURCE
from raybench.scripts.workspace import Workspace, arm_files
from raybench.training.context import JobContext, RunContext
from raybench.training.results import reported_result

LAST_LINES = 20
SMOKE_SECONDS = 30
MOST_RESEEDED = 50
KILLED = frozenset(sign for number in (signal.SIGKILL, signal.SIGTERM) for sign in (-number, 128 + number))
"""The exit statuses of a command that was killed, and of a shell whose command was."""

_verified: set[str] = set()


class ScriptKilled(RunFailed):
    """The command was killed from outside."""


class ScriptRunner:
    """Trains by running the user's command, and reads the score from what it prints or writes."""

    def check(self, job: Check, context: JobContext) -> Checked:
        """Check nothing. A script cannot be tried in part, so its first real run is its check."""
        return Checked("ok")

    def smoke_run(self, job: SmokeRun, context: JobContext) -> SmokeResult:
        """Start a run, and stop it at its first score or after half a minute."""
        spec = RunSpec("", job.configs[0], FIRST_TUNING_SEED)
        with context.run("") as run_context:
            run = ScriptRun(job.track.code, job.arm.parts[0].code, spec, run_context)
            score = run.first_score()
        return SmokeResult(() if score is None else (score.hex() if math.isfinite(score) else None,), None)

    def train(self, job: Train, context: JobContext) -> Iterator[RunResult]:
        if job.track.id not in _verified:
            check_unchanged(job.track.code)
            _verified.add(job.track.id)
        spares = context.runs_folder and context.runs_folder.with_name("copies")
        for spec in job.runs:
            with context.run(spec.run_id) as run_context:
                run = ScriptRun(job.track.code, job.arm.parts[0].code, spec, run_context, spares)
                try:
                    result = run.to_the_end(job.arm.name, score_test=job.score_test)
                except ScriptKilled:
                    # The fork server tries a killed process again, and the run's folder is still there.
                    os.kill(os.getpid(), signal.SIGKILL)
                except RunFailed:
                    # A second attempt could otherwise resume past the crash, and so give a score.
                    run_context.delete_folder()
                    raise
                yield result


class ScriptRun:
    """One attempt at one run of a script."""

    def __init__(
        self, task: Code, arm: Code, spec: RunSpec, context: RunContext, spares: Path | None = None
    ) -> None:
        self._task, self._arm, self._spec, self._context = ScriptTask.of(task), arm, spec, context
        folder = context.folder.resolve()
        self._own_folder, self._notes = folder / "dir", folder / "notes"
        if self._own_folder.exists():
            kill_leftovers(str(self._own_folder))
            context.output("raybench: trying this run again, in the same folder\n")
        self._own_folder.mkdir(exist_ok=True)
        self._workspace = Workspace(task, arm, folder, spares)
        self._cwd = self._workspace.root / self._task.folder
        self._metrics = [self._task.metric, *filter(None, [self._task.test_metric])]
        self._reader = scores.ScoreReader(self._metrics, self._task.metric_regex, self._source_lines())
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)

    def to_the_end(self, name: str, *, score_test: bool) -> RunResult:
        """Run the command, and return its result. A command that fails has none, whatever it printed."""
        started = time.perf_counter()
        with self._start() as process:
            deque(self._follow(process), maxlen=0)
            self._check_status(process.wait())
        seconds, notes = time.perf_counter() - started, environment.read_notes(self._notes)
        if notes and notes["crashed"]:
            raise RunFailed(f"{notes['crashed'][0]}, though its command exited with status 0", self._ending())
        self._workspace.check_fresh_start(notes["read"] if notes else None)
        found = self._scores()
        self._workspace.give_back()
        return reported_result(
            self._spec.run_id,
            name,
            val=found[0],
            test=found[-1] if score_test else None,
            seconds=seconds,
            curves={
                ("val_metric" if n == self._task.metric else n): c for n, c in self._reader.curves.items()
            },
            declared=self._metrics,
            reseeded=notes["reseeded"][:MOST_RESEEDED] if notes else None,
        )

    def first_score(self) -> float | None:
        """Run the command until it gives a score, or return None if that takes too long."""
        deadline = time.monotonic() + SMOKE_SECONDS
        with self._start() as process:
            for _ in self._follow(process):
                if not self._task.metric_file and (score := self._reader.last(self._task.metric)) is not None:
                    return score
                if time.monotonic() > deadline:
                    return None
            self._check_status(process.wait())
        return self._scores()[0]

    @cached_property
    def _values(self) -> dict[str, Any]:
        gpus = len([gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu])
        return {
            **ScriptVersion.of(self._arm).settings,
            **self._spec.config,
            "seed": self._spec.seed,
            "dir": str(self._own_folder),
            "root": str(self._workspace.root),
            "port": environment.free_port(),
            "gpus": gpus,
            "cpus": self._task.threads or os.cpu_count(),
        }

    @cached_property
    def _metric_file(self) -> Path | None:
        name = self._task.metric_file
        return self._cwd / command.filled(name, self._values) if name else None

    def _source_lines(self) -> list[str]:
        """Return the arm's lines of code that name a metric, since some scripts print their own source."""
        names = [metric.split()[0].encode() for metric in self._metrics]
        return [
            line.decode(errors="replace")
            for file, blob in arm_files(self._arm).items()
            if any(name in blob.content for name in names)
            and SOURCE.fullmatch(file)
            and not file.endswith(".json")
            for line in blob.content.splitlines()
            if any(name in line for name in names)
        ]

    def _start(self) -> ScriptProcess:
        task, placed = self._task, command.placeholders([*self._task.words, *self._task.env.values()])
        knobs, settings = (
            {name: value for name, value in given.items() if name not in placed}
            for given in (self._spec.config, ScriptVersion.of(self._arm).settings)
        )
        if task.script and (knobs or settings):
            source = arm_files(self._arm)[task.script].content
            (self._workspace.root / task.script).write_bytes(
                constants.with_constants(source, knobs, settings)
            )
        if self._metric_file:
            self._metric_file.unlink(missing_ok=True)  # Only what this attempt writes may count.
        self._cwd.mkdir(parents=True, exist_ok=True)
        variables = environment.environment_of(task, self._values, self._spec.run_id, self._notes)
        words = command.filled_words(task.words, self._values)
        self._context.output(f"$ {shlex.join(words)}\n")
        return ScriptProcess(words, self._cwd, variables)

    def _follow(self, process: ScriptProcess) -> Iterator[None]:
        for line in process.lines():
            if line is not None:
                self._last_lines.append(shown := line.rstrip("\r").rpartition("\r")[2])
                self._context.output(f"{shown}\n")
                if self._task.metric in (found := self._reader.read(line)):
                    found["val_metric"] = found[self._task.metric]
                    self._context.report(self._reader.curves[self._task.metric][-1][0], None, found)
            self._context.flush(due_only=True)
            yield
        self._context.flush()

    def _check_status(self, status: int) -> None:
        if status:
            how = (
                f"was ended by a signal ({signal.strsignal(-status)})"
                if status < 0
                else f"exited with status {status}"
            )
            kind = ScriptKilled if status in KILLED else RunFailed
            raise kind(f"its command {how}", self._ending())

    def _ending(self) -> str:
        text = "".join(f"{line[-500:]}\n" for line in self._last_lines)
        if "No such file" in text or "FileNotFoundError" in text:
            text += "A run sees no untracked output, and on another node no untracked file. Use --file.\n"
        return text + (
            f"All its output: raybench logs {self._spec.run_id[:8]}\n" if self._spec.run_id else ""
        )

    def _scores(self) -> list[float]:
        file, shown, reader = self._metric_file, self._task.metric_file, self._reader
        if file and not file.is_file():
            raise InputError(
                f"The run did not write {shown}.", f"Check --metric-file. It printed:\n{self._ending()}"
            )
        if file:
            found = scores.numbers_in_file(file, str(shown))
            for name, value in list(found.items())[: scores.MOST_FURTHER_METRICS]:
                reader.curves.setdefault(name, [(1, value)])
        else:
            found = {name: points[-1][1] for name, points in reader.curves.items()}
        for metric in (metric for metric in self._metrics if metric not in found):
            names = ", ".join(list(found if file else reader.names)[:40])
            fix = (
                f"Name one of those that it gave: {names}."
                if names
                else f"It gave no named number:\n{self._ending()}"
            )
            if reader.in_progress_bar and not file:
                fix = f"It is only in a progress bar, which --metric-regex alone reads. {fix}"
            sought = "--metric-regex" if self._task.metric_regex and metric == self._task.metric else metric
            raise InputError(
                f"The run {f'wrote {shown} with' if file else 'printed'} no number for {sought}.", fix
            )
        return [found[metric] for metric in self._metrics]
