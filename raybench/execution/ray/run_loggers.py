"""Shows every run, of tuning and of confirmation alike, to Tune's loggers as a trial of its own.

The loggers run on a thread of their own, since MLflow and W&B are slow enough to hold up every slot.
"""

import logging
import math
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from raybench.execution.ray import compat
from raybench.execution.ray.messages import LogsFinished, Printed, UseLoggers
from raybench.jobs import Progress, RunEvent, RunResult, RunSpec, Train

log = logging.getLogger(__name__)

LIVE_SECONDS = {"tensorboard": 0.0, "mlflow": 5.0, "wandb": 0.0}
"""The training loss of a run is logged at most this often. Every validation score is logged."""
OPEN_WANDB_RUNS = 4
"""Tune starts two processes for each W&B run, so only this many that have ended may still be closing."""


@dataclass(eq=False)
class LoggedRun:
    """One run, with those attributes of a Tune trial that the loggers read."""

    name: str
    trial_id: str
    config: dict[str, Any]
    local_path: str
    experiment_dir_name: str
    last_steps: dict[str, int] = field(default_factory=dict)
    """The step up to which each curve has been logged."""
    last_report: float = -math.inf
    reports: int = 0

    @property
    def evaluated_params(self) -> dict[str, Any]:
        return self.config

    def init_local_path(self) -> None:
        os.makedirs(self.local_path, exist_ok=True)

    def __str__(self) -> str:
        return self.name


def _tune_logger(name: str, folder: Path) -> Any:
    if name == "tensorboard":
        from ray.tune.logger import TBXLoggerCallback

        return TBXLoggerCallback()
    if name == "mlflow":
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        return MLflowLoggerCallback(
            os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.with_name('mlflow.db')}",
            experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME", "raybench"),
        )
    from ray.air.integrations.wandb import WandbLoggerCallback

    # W&B runs in Ray actors, which on a cluster would not see the user's variables.
    chosen = {key: os.environ.get(f"WANDB_{key.upper()}") for key in ("mode", "entity")}
    settings = {"base_url": url} if (url := os.environ.get("WANDB_BASE_URL")) else None
    return WandbLoggerCallback(os.environ.get("WANDB_PROJECT", "raybench"), **chosen, settings=settings)


class RunLoggers:
    """Passes the events of runs to the loggers. One that fails is named and dropped."""

    def __init__(self, message: UseLoggers, send: Callable[[object], None]) -> None:
        self._folder, self._send = Path(message.folder), send
        self._loggers: dict[str, Any] = {}
        self._runs: dict[tuple[str, str], LoggedRun] = {}
        self._news: SimpleQueue[tuple[Train, Sequence[RunEvent], bool] | None] = SimpleQueue()
        threading.Thread(target=self._work, args=(message.names,), daemon=True).start()

    def hear(self, job: Train, events: Sequence[RunEvent], *, has_ended: bool) -> None:
        self._news.put((job, events, has_ended))

    def finish(self) -> None:
        """Have `LogsFinished` sent once all is written."""
        self._news.put(None)

    def _work(self, names: Sequence[str]) -> None:
        self._loggers = dict.fromkeys(names)
        self._for_each(self._set_up)
        for job, events, has_ended in iter(self._news.get, None):
            self._for_each(self._log, job, events, has_ended)
        self._for_each(lambda name: self._loggers[name].on_experiment_end(trials=[]))
        self._send(LogsFinished())

    def _for_each(self, action: Callable[..., None], *arguments: Any) -> None:
        for name in list(self._loggers):
            try:
                action(name, *arguments)
            except Exception as error:
                log.exception("The %s logger failed", name)
                self._send(
                    Printed(f"warning: --log-to {name} has stopped, and the sweep goes on: {error!r}\n")
                )
                del self._loggers[name]

    def _set_up(self, name: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._loggers[name] = _tune_logger(name, self._folder)
        self._loggers[name].setup()

    def _log(self, name: str, job: Train, events: Sequence[RunEvent], has_ended: bool) -> None:
        logger, specs = self._loggers[name], {spec.run_id: spec for spec in job.runs}
        for event in events:
            if not isinstance(event, Progress | RunResult):
                continue
            if (name, event.run_id) not in self._runs:
                self._runs[name, event.run_id] = self._new_run(job, specs[event.run_id])
                logger.log_trial_start(self._runs[name, event.run_id])
            run = self._runs[name, event.run_id]
            if isinstance(event, RunResult):
                _report(logger, run, _final_points(event))
                self._end(name, event.run_id, failed=event.status != "ok")
            elif "val_metric" in event.metrics or time.monotonic() - run.last_report >= LIVE_SECONDS[name]:
                _report(logger, run, [(event.step, *point) for point in event.metrics.items()])
        for run_id in specs if has_ended else ():
            if (name, run_id) in self._runs:
                self._end(name, run_id, failed=True)

    def _end(self, name: str, run_id: str, *, failed: bool) -> None:
        logger = self._loggers[name]
        logger.log_trial_end(self._runs.pop((name, run_id)), failed)
        training = sum(key[0] == name for key in self._runs)
        while name == "wandb" and compat.open_wandb_runs(logger) > training + OPEN_WANDB_RUNS:
            time.sleep(0.2)

    def _new_run(self, job: Train, spec: RunSpec) -> LoggedRun:
        knobs = ",".join(f"{knob}={value}" for knob, value in spec.config.items())
        words = [job.track.name, job.arm.name, job.phase, knobs or "default", f"seed={spec.seed}"]
        parts = [re.sub(r"[^\w=,+.-]|^\.", "_", word, flags=re.ASCII)[:150] for word in words]
        facts = {"track": job.track.name, "arm": job.arm.name, "phase": job.phase, "seed": spec.seed}
        config = {**spec.config, **facts, "run_id": spec.run_id, "sweep_id": self._folder.name}
        folder = self._folder.joinpath(*parts[:-1], f"{parts[-1]},{spec.run_id[:8]}")
        trial_id = f"{spec.run_id[:12]}-{os.urandom(3).hex()}"
        run = LoggedRun(" ".join(words[1:]), trial_id, config, str(folder), self._folder.name)
        run.init_local_path()
        return run


def _final_points(result: RunResult) -> list[tuple[int, str, float]]:
    points = [
        (step, name, value)
        for name, curve in result.curves.items()
        for step, value in zip(*curve, strict=True)
    ]
    last = max([result.steps or 1, *(step for step, *_ in points)])
    scores = {
        "final_val_metric": result.val_metric,
        "test_metric": result.test_metric,
        "seconds": result.seconds,
    }
    return points + [(last, name, value) for name, value in scores.items() if value is not None]


def _report(logger: Any, run: LoggedRun, points: list[tuple[int, str, float]]) -> None:
    """Log the points that lie beyond what each curve has, so that steps repeated after a kill show once."""
    by_step: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for step, name, value in points:
        if step > run.last_steps.get(name, -1):
            by_step[step][re.sub(r"[^\w./ -]", "_", name)] = value
    for step, name, _ in points:
        run.last_steps[name] = max(step, run.last_steps.get(name, -1))
    for step, values in sorted(by_step.items()):
        run.reports, run.last_report = run.reports + 1, time.monotonic()
        # TensorBoard and MLflow plot against the first, unless it is 0. W&B needs the second to rise.
        counters = {"timesteps_total": step, "training_iteration": run.reports if step else 0}
        logger.log_trial_result(run.reports, run, {**values, **counters})
