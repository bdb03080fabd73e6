"""Uses the lake as a sweep's cache and checkpoint."""

import math
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import polars as pl

from raybench.engine.outputs import RunOutputs
from raybench.execution.executor import Place
from raybench.ids import measurement_id
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.jobs import (
    REFERENCE,
    Check,
    Checked,
    Failure,
    KeptWeights,
    Measure,
    Measured,
    RunResult,
    Train,
    Yardsticks,
    YardstickScores,
)
from raybench.lake import Lake
from raybench.plugins.description import Arm, TrackDescription
from raybench.plugins.space import canonical
from raybench.protocol.needs import Scores

WEIGHTS = "weights"
HELD_SECONDS = 2.0
"""Packs of lanes end several times a second, so their rows wait up to this long to share a file."""
_RUN_COLUMNS = [
    field.name for field in fields(RunResult) if field.name not in ("curves", "weights", "probed")
]


class Known(NamedTuple):
    """What the protocol needs of a finished run."""

    metric: float | None
    update_norm: float | None
    test_blocks: list[float] | None
    weight_norm: float | None


def scores_of(runs: Sequence[Known]) -> Scores:
    """Return the runs of one need in the form that the protocol is sent."""
    metrics, update_norms, test_blocks, weight_norms = zip(*runs, strict=True) if runs else ((),) * 4
    return Scores(metrics, update_norms, test_blocks, weight_norms)


class Store:
    """Reads once what the lake holds of a sweep's tracks and arms, and adds each new result to both."""

    def __init__(self, lake: Lake, sweep_id: str, planned: Planned) -> None:
        pairings = [entry for entry in planned if isinstance(entry, PlannedComparison)]
        self.lake = lake
        self.sweep_id = sweep_id
        self.outputs = RunOutputs(lake)
        on_tracks = pl.col("track_id").is_in(list({pairing.track.id for pairing in pairings}))
        arm_ids = {arm.id for pairing in pairings for arm in pairing.arms}
        ours = on_tracks & pl.col("arm_id").is_in(list(arm_ids))
        # A run that scored the test split is judged on it; any other was tuned on validation.
        metric = pl.coalesce("test_metric", "val_metric")
        runs = lake.scan("runs").filter(ours).select("run_id", metric, *Known._fields[1:])
        self.runs = {run_id: Known(*rest) for run_id, *rest in runs.collect().iter_rows()}
        whole = lake.scan("runs").filter(ours, status="ok").select("run_id", "seconds").drop_nulls()
        self.seconds: dict[str, float] = dict(whole.collect().iter_rows())
        """The time of each run that did not diverge."""
        checks = lake.scan("checks").filter(ours).sort("revision").collect()
        self.checks = {row["check_id"]: _checked(row) for row in checks.iter_rows(named=True)}
        self.measurements = set(lake.scan("measurements").filter(ours).collect()["measurement_id"])
        yardsticks = lake.scan("yardsticks").filter(on_tracks).select("track_id", "seed")
        self.yardsticks = set(yardsticks.collect().iter_rows())
        self._weights: set[str] | None = None
        # Curves come first: a run that is in the lake is never trained again, so it must be whole.
        self._held: dict[str, list[dict[str, Any]]] = {"curves": [], "runs": []}
        self._due = math.inf

    def has_weights(self, run_id: str, kept: KeptWeights) -> bool:
        if self._weights is None:
            self._weights = set(self.lake.file_names(WEIGHTS))
        return _weights_file(run_id, kept) in self._weights

    def append(self, table: str, rows: Iterable[dict[str, Any]]) -> None:
        self.lake.append(table, rows, self.sweep_id)

    def flush(self, *, if_due: bool = False) -> None:
        """Write the runs that are held back. This must be called before the lake's runs are read."""
        if if_due and time.monotonic() < self._due:
            return
        for table, rows in self._held.items():
            self.append(table, rows)
            rows.clear()
        self._due = math.inf

    def add_runs(self, job: Train, runs: Sequence[RunResult], where: Place) -> None:
        specs = {spec.run_id: spec for spec in job.runs}
        for run in runs:
            if run.weights is not None and not self.has_weights(run.run_id, job.keep_weights):
                self.lake.put_file(f"{WEIGHTS}/{_weights_file(run.run_id, job.keep_weights)}", run.weights)
            for probes, measured in zip(job.probes, run.probed, strict=False):
                self.add_measurements(probes, measured)
        if self._weights is not None and job.keep_weights:
            self._weights.update(_weights_file(run.run_id, job.keep_weights) for run in runs)
        shared = {
            **_owners(job.track, job.arm),
            "phase": job.phase,
            "lower_is_better": job.track.lower_is_better,
            "engine": REFERENCE if job.kernel == REFERENCE else "lanes",
            "kernel": job.kernel,
            "device": job.device,
            "node": where.node,
            "gpus": ",".join(where.gpus),
            "worker": where.worker,
        }
        new = [run for run in runs if run.run_id not in self.runs]
        rows: list[dict[str, Any]] = [
            {column: getattr(run, column) for column in _RUN_COLUMNS}
            | shared
            | {"seed": specs[run.run_id].seed, "config": canonical(specs[run.run_id].config)}
            | {"metrics": run.metrics and [{"name": k, "value": v} for k, v in run.metrics.items()]}
            | ({} if job.track.sampling == "fixed" else {"test_blocks": None})
            for run in new
        ]
        curves = [
            {"run_id": run.run_id, "name": name, "step": steps, "value": values}
            for run in new
            for name, (steps, values) in run.curves.items()
        ]
        self._held["curves"] += curves
        self._held["runs"] += rows
        self._due = min(self._due, time.monotonic() + HELD_SECONDS)
        # A run of the reference loop may have a checkpoint, which is deleted once `runs` holds its id.
        self.flush(if_due=job.kernel != REFERENCE)
        for row in rows:
            metric = row["test_metric" if job.score_test else "val_metric"]
            self.runs[row["run_id"]] = Known(metric, *(row[column] for column in Known._fields[1:]))
            if row["status"] == "ok":
                self.seconds[row["run_id"]] = row["seconds"]

    def add_check(self, check_id: str, job: Check, checked: Checked) -> None:
        revision = int(check_id in self.checks)
        row = {"check_id": check_id, "revision": revision, **_owners(job.track, job.arm), **vars(checked)}
        self.append("checks", [row])
        self.checks[check_id] = checked

    def add_measurements(self, job: Measure, measured: Measured) -> None:
        seeds = {spec.run_id: spec.seed for spec in job.runs}
        kinds = {prediction.name: prediction.kind for prediction in job.probes_of.predictions}
        shared = {**_owners(job.track, job.arm), "idea": job.probes_of.name}
        rows = [
            {
                **vars(item),
                **shared,
                "measurement_id": key,
                "seed": seeds[item.run_id],
                "kind": kinds[item.prediction],
            }
            for item in measured.measurements
            if (
                key := measurement_id(
                    item.run_id, job.probes_of.checks_id, item.prediction, canonical(job.probe_config)
                )
            )
            not in self.measurements
        ]
        self.append("measurements", rows)
        self.measurements.update(row["measurement_id"] for row in rows)

    def add_yardsticks(self, job: Yardsticks, scores: YardstickScores) -> None:
        track = {"track": job.track.name, "track_id": job.track.id}
        rows = zip(job.seeds, scores.constant, scores.linear, strict=True)
        self.append("yardsticks", [{**track, "seed": s, "constant": c, "linear": li} for s, c, li in rows])

    def add_failure(
        self,
        track: TrackDescription | str,
        arm: Arm | str,
        stage: str,
        failure: Failure,
        run_ids: Sequence[str] = (),
    ) -> None:
        row = {
            "failure_id": uuid.uuid4().hex,
            **_owners(track, arm),
            "stage": stage,
            "run_ids": list(run_ids),
        }
        self.append(
            "failures",
            [{**row, "kind": failure.kind, "message": failure.message, "traceback": failure.detail}],
        )


def _weights_file(run_id: str, kept: KeptWeights) -> str:
    return f"{run_id}.trained.pt" if kept == "trained" else f"{run_id}.pt"


def _owners(track: TrackDescription | str, arm: Arm | str) -> dict[str, Any]:
    names = {"track": track, "arm": arm}
    return {key: getattr(owner, "name", owner) for key, owner in names.items()} | {
        f"{key}_id": getattr(owner, "id", None) for key, owner in names.items()
    }


def _checked(row: dict[str, Any]) -> Checked:
    values = {field.name: row[field.name] for field in fields(Checked)}
    return Checked(**{**values, "kernels": tuple(row["kernels"]), "patched": tuple(row["patched"] or ())})
