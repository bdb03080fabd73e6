"""What went wrong, newest first: errors, time-outs, crashes, failed checks and diverged runs."""

import polars as pl

import raybench as rb

COLUMNS = ["arm", "track", "arm_id", "stage", "kind", "message", "written_at"]


def query(lake: rb.Lake) -> pl.LazyFrame:
    checks = lake.checks.filter(pl.col("status") != "ok").with_columns(stage=pl.lit("check"), kind="status")
    diverged = lake.scan("runs").filter(status="diverged")
    diverged = diverged.with_columns(stage="phase", kind="status", message="config")
    return (
        pl.concat([rows.select(COLUMNS) for rows in (lake.failures, checks, diverged)])
        .sort("written_at", "message")
        .group_by("arm", "track", "arm_id", "stage", "kind")
        .agg(count=pl.len(), last_at=pl.last("written_at"), last_message=pl.last("message"))
        .sort("last_at", "arm", "track", "stage", "kind", descending=[True, False, False, False, False])
        .select(pl.exclude("arm_id"), "arm_id")
    )
