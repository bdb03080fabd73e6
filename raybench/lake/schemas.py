"""The lake's tables. A column's description is the one the manual shows."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

FORMAT_VERSION = 2
FORMAT_KEY = b"raybench.format"

TEXT, INT, FLOAT, BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
TIME = pa.timestamp("us", "UTC")


@dataclass(frozen=True)
class TableSchema:
    name: str
    doc: str
    key: tuple[str, ...]
    """Rows that agree on these columns are one fact written twice; readers keep the earliest."""
    own_columns: dict[str, tuple[pa.DataType, str]]

    @property
    def columns(self) -> dict[str, tuple[pa.DataType, str]]:
        return {
            **self.own_columns,
            "sweep_id": (TEXT, "The sweep or import that wrote the row."),
            "written_at": (TIME, "When it was written."),
        }

    @cached_property
    def schema(self) -> pa.Schema:
        fields = [(name, kind) for name, (kind, _) in self.columns.items()]
        return pa.schema(fields, metadata={FORMAT_KEY: str(FORMAT_VERSION).encode()})


_TRACK = {
    "track": (TEXT, "The track's name."),
    "track_id": (TEXT, "A hash of the track's code and data files."),
}
_ARM = {
    "arm": (TEXT, "`baseline`, or the idea's name."),
    "arm_id": (TEXT, "A hash of the arm's code and data files: one version of an idea."),
}

RUNS = TableSchema(
    "runs",
    "One finished training of an arm with one config on one seed.",
    ("run_id",),
    {
        "run_id": (TEXT, "A hash of all that decides the result."),
        **_TRACK,
        **_ARM,
        "phase": (TEXT, "`tune` or `confirm`."),
        "seed": (INT, "Decides the data, the initial weights and the batch order."),
        "config": (TEXT, "The knobs' values, as canonical JSON."),
        "status": (TEXT, "`ok` or `diverged`."),
        "val_metric": (FLOAT, "The metric on the validation split; null if diverged."),
        "test_metric": (FLOAT, "The metric on the test split; null while tuning, except under protocol v1."),
        "test_blocks": (pa.list_(FLOAT), "The test metric in each of 20 blocks, for a fixed test set."),
        "metrics": (
            pa.list_(pa.struct([("name", TEXT), ("value", FLOAT)])),
            "The further metrics, each a `name` and a `value`, on the split that the run is judged on.",
        ),
        "lower_is_better": (BOOL, "The metric's direction."),
        "engine": (TEXT, "`lanes` or `reference`; `imported` for a run made elsewhere."),
        "kernel": (TEXT, "Which form of lanes, or `reference`."),
        "seconds": (FLOAT, "Wall time; for lanes, the run's share of its pack's."),
        "steps": (INT, "Updates of the weights, by any optimizer and in any hook."),
        "examples": (INT, "Training examples read, in any hook."),
        "trained_examples": (INT, "Those of them that were trained on."),
        "backward_passes": (INT, "Backward passes, in any hook."),
        "flops": (INT, "Floating-point operations; in the reference loop, of one confirmation seed in 8."),
        "parameters": (INT, "Parameters of what predicts."),
        "trainable_parameters": (INT, "Those of them that are not frozen."),
        "model": (TEXT, "The class of the model that was trained."),
        "model_shape": (TEXT, "A hash of the shapes of the parameters."),
        "update_norm": (FLOAT, "The mean length of a step's change to the parameters."),
        "weight_norm": (FLOAT, "The length of the trained parameters, as one vector."),
        "read_validation": (BOOL, "Whether a hook used `run.val`."),
        "reads_other_rows": (
            BOOL,
            "Whether a held-out row's prediction depends on others; null while tuning.",
        ),
        "data_sources": (
            pa.list_(TEXT),
            "Where a hook took labelled data from the track, beside `run.train`.",
        ),
        "reseeded": (pa.list_(TEXT), "The calls whose seeds raybench varied in a Python script."),
        "node": (TEXT, "Ray's id of the node."),
        "device": (TEXT, "`cpu` or `cuda`."),
        "gpus": (TEXT, "The GPUs that the run could see, as in `CUDA_VISIBLE_DEVICES`."),
        "worker": (TEXT, "`tune:<trial id>` or `pool:<actor id>`."),
    },
)

CURVES = TableSchema(
    "curves",
    "One series of one run.",
    ("run_id", "name"),
    {
        "run_id": (TEXT, "The run."),
        "name": (TEXT, "`train_loss`, `val_metric`, or a name given to `run.log`."),
        "step": (pa.list_(INT), "The steps at which it was recorded."),
        "value": (pa.list_(FLOAT), "Its values."),
    },
)

FAILURES = TableSchema(
    "failures",
    "An attempt that gave no result. It is tried again by the next sweep.",
    ("failure_id",),
    {
        "failure_id": (TEXT, "Unique to the attempt."),
        **_TRACK,
        **_ARM,
        "stage": (TEXT, "`load`, `check`, `tune`, `confirm`, `measure` or `yardsticks`."),
        "run_ids": (pa.list_(TEXT), "The run that failed. Version 0.1.0 listed its whole pack."),
        "kind": (TEXT, "`error`, `input`, `unfit`, `timeout`, `crash` or `out_of_memory`."),
        "message": (TEXT, "What went wrong, in a line."),
        "traceback": (TEXT, "The traceback, where there is one."),
    },
)

CHECKS = TableSchema(
    "checks",
    "What was found before training an arm on a track: its self-check, its fit and its kernels.",
    ("check_id", "revision"),
    {
        "check_id": (TEXT, "A hash of the track, the arm, its self-check and the platform."),
        "revision": (INT, "0, or 1 if lanes were withdrawn during training. The highest counts."),
        **_TRACK,
        **_ARM,
        "status": (TEXT, "`ok`, `self_check_failed` or `unfit`."),
        "message": (TEXT, "Why it failed, or why it takes the reference loop."),
        "kernels": (pa.list_(TEXT), "The kernels it may use, best first."),
        "lanes": (INT, "How many runs a pack of lanes holds."),
        "seconds": (FLOAT, "A rough time for one run in the reference loop."),
        "fixed_test_set": (BOOL, "Whether two seeds gave the same test split."),
        "patched": (pa.list_(TEXT), "What the track or the arm replaced in torch or in raybench."),
        "hides_schedule": (
            BOOL,
            "Whether the track has a schedule, which the arm's `lr_scale` does not use.",
        ),
    },
)

MEASUREMENTS = TableSchema(
    "measurements",
    "One prediction's probe on one run.",
    ("measurement_id",),
    {
        "measurement_id": (TEXT, "A hash of the run's id and the probe's source."),
        "run_id": (TEXT, "The run."),
        **_TRACK,
        **_ARM,
        "seed": (INT, "The run's seed."),
        "idea": (TEXT, "The idea that declares the prediction."),
        "prediction": (TEXT, "The prediction's name."),
        "kind": (TEXT, "`bound`, `monotone`, `invariant`, `match`, `trend` or `contrast`."),
        "status": (TEXT, "`ok`, `not_applicable`, `not_finite` or `error`."),
        "value": (FLOAT, "The one number kept of the run; null unless `ok`."),
        "message": (TEXT, "The probe's traceback, or why there is no value."),
        "flaw": (TEXT, "`cannot_fail` or `own_log`, if the value is no evidence for that reason."),
        "val_metric": (FLOAT, "The validation metric of the replay that was probed."),
    },
)

YARDSTICKS = TableSchema(
    "yardsticks",
    "What trivial models score on one seed's test split.",
    ("track_id", "seed"),
    {
        **_TRACK,
        "seed": (INT, "The seed."),
        "constant": (FLOAT, "The best constant predictor's metric."),
        "linear": (FLOAT, "A linear model's metric; null where the track has none."),
    },
)

VERDICTS = TableSchema(
    "verdicts",
    "One sweep's judgement of one idea on one track.",
    ("sweep_id", "track", "idea"),
    {
        "comparison_id": (TEXT, "A hash of the code of the track and both arms."),
        **_TRACK,
        "idea": (TEXT, "The idea's name."),
        "idea_id": (TEXT, "Its `arm_id`."),
        "baseline": (TEXT, "The baseline's name: `baseline`, unless `--baseline` or `--against` was given."),
        "baseline_id": (TEXT, "The baseline's `arm_id`."),
        "metric": (TEXT, "The metric's name."),
        "protocol": (TEXT, "`default`, `lean` or `v1`."),
        "imported": (BOOL, "Whether it came from a report made elsewhere."),
        "verdict": (TEXT, "`helps`, `harms`, `no effect`, `no worse`, `inconclusive` or `not judged`."),
        "replication": (INT, "j, if this was the lake's j-th replication, whether it won or not."),
        "replicated": (
            BOOL,
            "Whether it is a win on seeds reserved by `--replicate`, and not on a fixed test set.",
        ),
        "comparisons": (INT, "How many comparisons shared its sweep's error budget."),
        "lower_is_better": (BOOL, "The metric's direction."),
        "sampling": (TEXT, "`fresh`, `resplit`, or `fixed` if every seed shared one test set."),
        "n_seeds": (INT, "The pairs shown, or under `lean` the idea's runs."),
        "baseline_config": (TEXT, "The baseline's frozen config, as canonical JSON."),
        "idea_config": (TEXT, "The idea's."),
        "baseline_run_ids": (pa.list_(TEXT), "The baseline's runs, in the order of their seeds."),
        "idea_run_ids": (pa.list_(TEXT), "The idea's, likewise."),
        "baseline_mean": (FLOAT, "The baseline's mean test metric."),
        "idea_mean": (FLOAT, "The idea's."),
        "delta_mean": (FLOAT, "The mean of idea minus baseline."),
        "ci_low": (FLOAT, "The lower end of its plain 95% interval."),
        "ci_high": (FLOAT, "The upper end."),
        "p_value": (FLOAT, "The plain p-value of the pairs shown."),
        "p_adjusted": (FLOAT, "The p-value that the verdict rests on."),
        "mde80": (FLOAT, "The effect that these seeds find 80% of the time."),
        "time_ratio": (FLOAT, "The idea's seconds a run over the baseline's."),
        "signature": (TEXT, "`confirmed`, `refuted`, `inconclusive` or `undeclared`."),
        "findings": (pa.list_(TEXT), "The codes of its findings."),
        "blocked": (BOOL, "Whether a finding is blocking."),
        "tags": (TEXT, "The tags of its idea and its sweep, as JSON; null if there are none."),
        "document": (TEXT, "The whole report, as `sweep --json` prints it."),
    },
)

SWEEPS = TableSchema(
    "sweeps",
    "One command, and where it ran.",
    ("sweep_id",),
    {
        "command": (TEXT, "A command line that repeats it."),
        "options": (TEXT, "Its design, as JSON."),
        "ideas": (pa.list_(TEXT), "The ideas' names."),
        "tracks": (pa.list_(TEXT), "The tracks' names."),
        "git_commit": (TEXT, "The commit checked out in its folder, with `-dirty` if files had changed."),
        "versions": (TEXT, "Of Python and the main packages, as JSON."),
        "hardware": (TEXT, "The driver's machine and the device type, as JSON."),
    },
)

PROGRESS = TableSchema(
    "progress",
    "A sweep's state, written when it changes and every 10 seconds while it trains.",
    ("sweep_id", "written_at"),
    {
        "state": (TEXT, "`running`, `finished`, `interrupted` or `failed`."),
        "trained": (INT, "Runs trained by this sweep so far."),
        "cached": (INT, "Runs it found in the lake."),
        "remaining": (INT, "An estimate of the runs still to train."),
        "decided": (INT, "Comparisons that have stopped."),
        "comparisons": (INT, "Comparisons in all."),
        "seconds_left": (FLOAT, "An estimate, once there is one."),
        "running": (TEXT, "The runs in training, each with its step and its curve so far, as JSON."),
    },
)

SOURCES = TableSchema(
    "sources",
    "One source file of one version of a track or an arm.",
    ("owner_id", "part", "module"),
    {
        "owner_id": (TEXT, "A `track_id` or an `arm_id`."),
        "part": (INT, "The position in a stack of ideas; 0 for a track."),
        "name": (TEXT, "The track's or idea's name."),
        "class_name": (TEXT, "Its class."),
        "module": (TEXT, "The import name of a local module; empty for the plug-in's own file."),
        "path": (TEXT, "Where the file lay."),
        "text": (TEXT, "Its text."),
        "files": (TEXT, "The hashes of the plug-in's data files, as JSON."),
        "seal": (TEXT, "A hash of the row under its writer's own key, by which `replay` knows their code."),
    },
)

REPLICATIONS = TableSchema(
    "replications",
    "A reservation of unused seeds, and of a share of the lake's error budget.",
    ("replication_id", "number", "granted"),
    {
        "replication_id": (TEXT, "A hash of the comparison, its grids and the design."),
        "number": (INT, "j: it is tested at 0.05 / (j(j+1))."),
        "granted": (BOOL, "False for the claim, true once no other driver was seen to claim the same j."),
        "track": (TEXT, "The track's name."),
        "idea": (TEXT, "The idea's name."),
    },
)

_SETTING = {"setting_id": (TEXT, "A hash of the track and the machine. Scores compare only within one.")}

DECISIONS = TableSchema(
    "decisions",
    "The gate's decision on one candidate, or the start of a line of incumbents.",
    ("decision_id",),
    {
        "decision_id": (
            TEXT,
            "A hash of the line, the incumbent, the setting, the candidate and the answer.",
        ),
        "line": (TEXT, "The line's name."),
        "incumbent": (
            INT,
            "The number of the incumbent that it met; -1 for the start. A keep makes the next.",
        ),
        "decision": (TEXT, "`start`, `keep`, `discard` or `crash`."),
        "reason": (TEXT, "`first`, `better`, `not better`, `diverged`, `protected`, or a failure's kind."),
        "message": (TEXT, "How it crashed, or which protected files it changes."),
        "note": (TEXT, "The text of `--note`."),
        "candidate": (TEXT, "The word that named it."),
        "arm_id": (TEXT, "A hash of its files and settings."),
        "version": (TEXT, "Its archives in `trees/` and its settings, as JSON."),
        "patch_hash": (TEXT, "A hash of the patch, if it was given as one."),
        "changed": (pa.list_(TEXT), "The files in which it differs from the incumbent."),
        "diff": (TEXT, "Its changes to them."),
        **_TRACK,
        **_SETTING,
        "options": (TEXT, "The flags that say how to run the script, as JSON."),
        "metric": (TEXT, "The metric's name."),
        "lower_is_better": (BOOL, "The metric's direction."),
        "scores": (pa.list_(FLOAT), "Its runs' scores; null for a run that gave none."),
        "run_ids": (pa.list_(TEXT), "Those runs."),
        "incumbent_scores": (pa.list_(FLOAT), "The incumbent's scores that it was compared with."),
        "incumbent_run_ids": (pa.list_(TEXT), "Those runs."),
        "timed": (BOOL, "Whether they were made for this candidate alone, under `--timed`."),
        "gain": (FLOAT, "The difference of the means, positive if the candidate is better."),
        "sd": (FLOAT, "The standard deviation of one run, pooled over the line so far."),
        "p_value": (FLOAT, "The one-sided p-value, allowing for the looks."),
        "alpha": (FLOAT, "The largest p-value that would have been kept."),
    },
)

TOTALS = TableSchema(
    "totals",
    "An incumbent's gain over the start of its line, on runs that no decision used.",
    ("line", "incumbent", "setting_id", "runs"),
    {
        "line": (TEXT, "The line's name."),
        "incumbent": (INT, "The incumbent's number."),
        **_SETTING,
        "runs": (INT, "The runs of each of the two."),
        "metric": (TEXT, "The name of the test metric, or else of the metric."),
        "start_scores": (pa.list_(FLOAT), "The start's scores; null for a run that diverged."),
        "start_run_ids": (pa.list_(TEXT), "Those runs."),
        "scores": (pa.list_(FLOAT), "The incumbent's scores."),
        "run_ids": (pa.list_(TEXT), "Those runs."),
        "gain": (FLOAT, "The difference of the means, positive if the incumbent is better."),
        "ci_low": (FLOAT, "The lower end of its 95% interval."),
        "ci_high": (FLOAT, "The upper end."),
    },
)

BUDGETS = TableSchema(
    "budgets",
    "What a sweep with a budget has spent, written before each run starts and every 10 seconds.",
    ("sweep_id", "written_at"),
    {
        "budget_id": (TEXT, "A hash of its comparisons and design. Sweeps that share it spend one budget."),
        "runs": (INT, "The runs that this sweep has started so far."),
        "hours": (FLOAT, "Their device hours."),
        "configs": (INT, "The most configs for each arm, as fitted to the budget; null if there is no cap."),
        "tune_seeds": (INT, "The most tuning seeds for each config."),
        "tuning_is_final": (BOOL, "Whether the looks have begun, after which every resume tunes alike."),
    },
)

TABLES = {
    table.name: table
    for table in (
        RUNS,
        CURVES,
        FAILURES,
        CHECKS,
        MEASUREMENTS,
        YARDSTICKS,
        VERDICTS,
        SWEEPS,
        PROGRESS,
        SOURCES,
        REPLICATIONS,
        BUDGETS,
        DECISIONS,
        TOTALS,
    )
}
