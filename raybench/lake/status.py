"""What each sweep is doing, as its lake shows it."""

import json
from datetime import UTC, datetime
from typing import Any

import polars as pl

from raybench.errors import InputError, suggest
from raybench.lake.checkpoints import stored_checkpoints
from raybench.lake.lake import Lake, Location
from raybench.lake.logs import LOGS

SILENT_SECONDS = 60
"""A sweep writes its progress every 10 seconds. One silent for this long is taken for dead."""

_COUNTS = ("trained", "cached", "remaining", "decided", "comparisons", "seconds_left")


def status(lake: Location = None, *, sweep: str | None = None, last: int | None = 5) -> dict[str, Any]:
    """The `last` sweeps and all running ones, newest first, and the lake's unusable files.

    A sweep's `state` is `running`, `finished`, `interrupted`, `failed` or `dead`, and its `resume`
    is the command that finishes it. `sweep` picks one sweep by the start of its id.
    """
    lake = Lake(lake)
    lake.check_exists()
    sweeps = _states(lake, datetime.now(UTC))
    shown = sweeps
    if sweep is not None:
        shown = sweeps.filter(pl.col("sweep_id") == find_sweep(lake, sweep))
    elif last is not None:
        shown = sweeps.filter((pl.int_range(pl.len()) < last) | (pl.col("state") == "running"))
    mine = pl.col("sweep_id").is_in(shown["sweep_id"].implode())
    failures = _by_sweep(
        lake.failures.filter(mine)
        .sort("written_at")
        .group_by("sweep_id", "track", "arm", "stage", "kind", maintain_order=True)
        .agg(pl.last("message"), attempts=pl.len())
    )
    verdicts = _by_sweep(
        lake.scan("verdicts")
        .filter(mine)
        .select("sweep_id", "track", "idea", "verdict")
        .sort("track", "idea")
    )
    logs = set(lake.file_paths(LOGS))
    folder = lake.location.partition("?")[0]
    return {
        "lake": lake.location,
        "runs": lake.scan("runs").select(pl.len()).collect().item(),
        "sweeps_in_lake": sweeps.height,
        "sweeps": [
            {
                **row,
                "started_at": row["started_at"].isoformat(timespec="seconds"),
                "updated_at": row["updated_at"].isoformat(timespec="seconds"),
                "log": f"{folder}/{name}" if (name := f"{LOGS}/{row['sweep_id']}.log") in logs else None,
                "running": json.loads(row["running"] or "[]") if row["state"] == "running" else [],
                "failures": failures.get(row["sweep_id"], []),
                "verdicts": verdicts.get(row["sweep_id"], []),
            }
            for row in shown.iter_rows(named=True)
        ],
        "checkpoints": [
            {"run_id": run_id, "bytes": file.size} for run_id, file in stored_checkpoints(lake).items()
        ],
        "problems": [{"path": problem.path, "reason": problem.reason} for problem in lake.problems()],
    }


def find_sweep(lake: Lake, start: str) -> str:
    """The id of the one sweep that begins so, or of the latest for `last`."""
    columns = ("sweep_id", "written_at")
    both = pl.concat([lake.scan("sweeps").select(columns), lake.scan("verdicts").select(columns)])
    ids = (
        both.group_by("sweep_id")
        .agg(pl.min("written_at"))
        .sort(columns[::-1])
        .collect()["sweep_id"]
        .to_list()
    )
    if start in ids:
        return start
    matches = ids[-1:] if start == "last" else [sweep_id for sweep_id in ids if sweep_id.startswith(start)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{len(matches)} sweeps begin with {start!r}.", "Give more of the id.")
    fix = suggest(start, ids[-20:]) if ids else "It has none yet."
    raise InputError(f"The lake {lake.location} has no sweep {start!r}.", fix)


def _states(lake: Lake, now: datetime) -> pl.DataFrame:
    latest = (
        lake.progress.sort("written_at")
        .unique("sweep_id", keep="last")
        .select("sweep_id", "state", *_COUNTS, "running", updated_at="written_at")
    )
    concluded = lake.scan("verdicts").select("sweep_id").unique().with_columns(concluded=True)
    state, silent = pl.col("state"), pl.col("silent_seconds")
    # An import writes verdicts and no progress.
    stated = state.fill_null(pl.when("concluded").then(pl.lit("finished")).otherwise(pl.lit("running")))
    unfinished = state.is_in(["interrupted", "failed", "dead"])
    heir = pl.when(~unfinished).then("sweep_id").backward_fill().over("command")
    return (
        lake.sweeps.rename({"written_at": "started_at"})
        .join(latest, on="sweep_id", how="left")
        .join(concluded, on="sweep_id", how="left")
        .with_columns(pl.col("updated_at").fill_null(pl.col("started_at")), state=stated)
        .with_columns(silent_seconds=(now - pl.col("updated_at")).dt.total_seconds().clip(0))
        .with_columns(
            state=pl.when(state == "running", silent > SILENT_SECONDS).then(pl.lit("dead")).otherwise(state)
        )
        .sort("started_at", "sweep_id")
        .with_columns(
            pl.when(state == "running", pl.col("seconds_left").is_finite()).then("seconds_left"),
            resumed_by=pl.when(unfinished).then(heir),
        )
        .select(
            *("sweep_id", "state", "command", "ideas", "tracks", "started_at", "updated_at"),
            *("silent_seconds", *_COUNTS, "running", "resumed_by"),
            resume=pl.when(unfinished, pl.col("resumed_by").is_null()).then("command"),
        )
        .reverse()
        .collect()
    )


def _by_sweep(rows: pl.LazyFrame) -> dict[str, list[dict[str, Any]]]:
    parts = rows.collect().partition_by("sweep_id", as_dict=True, include_key=False)
    return {sweep_id: part.to_dicts() for (sweep_id,), part in parts.items()}
